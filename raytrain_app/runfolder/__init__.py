"""Looks after a run's folder, on a local disk or in object storage. The driver uses these modules in this order.

1. `lock` makes sure that only one running driver writes to the folder.
2. `record` says which run the folder holds, and whether a job may continue it. Start reading here.
3. `mirror` gives logs and metrics a local folder to grow in, and uploads them from there.
4. `crashes` remembers the rows that end their process.
5. `leftovers` deletes what killed writers have left, and `unused_base` the files in base/ that nothing refers to.

`farewell` lets `record` tell a driver that gave up on the storage from one that died.
"""
