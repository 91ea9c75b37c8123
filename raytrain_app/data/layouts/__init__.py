"""All that depends on a task's layout, behind one interface. Start reading at `handler`.

`tables`, `sequences` and `chunks` handle the three built-in layouts, and `custom` a user's own. `registry` finds the
handler of a layout.
"""
