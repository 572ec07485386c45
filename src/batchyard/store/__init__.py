"""The store: results that any project may take in place of running a job.

```text
v1/entries/AB/KEY       what a job made. It is written last, so an entry is whole or absent.
v1/blobs/AB/SHA256      the bytes of a file, kept once
v1/used/AB/KEY          when the entry was last taken
v1/leases/KEY.OWNER     what a running batch writes or reads in place, which `prune` spares
```
"""
