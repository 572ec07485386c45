"""A batch's workdir as `clean` sees it: its files, and the digests of its `Temp` outputs."""

from batchyard.runtime.base.workdir import Workdir
from batchyard.runtime.transfer.bucket_workdir import BucketWorkdir
from batchyard.runtime.transfer.transfers import Transfers
from batchyard.storage.contents import Contents
from batchyard.storage.remote import Remote
from batchyard.storage.temps import Stock, bucket_stock, local_stock


class WorkdirView:
    """A workdir, and the means to tell whether its `Temp` outputs are as their jobs made them."""

    def __init__(self, workdir: Workdir, contents: Contents) -> None:
        self.workdir, self.location, self.contents = workdir, workdir.location, contents

    def stock(self, name: str, folder: str) -> Stock:
        """The files in the `Temp` folder `name`, which specs spell as `folder`."""
        return local_stock(folder, f"{self.location}/{name}", self.contents)

    def times(self, name: str) -> dict[str, float]:
        """On a cluster: when each file that `sizes` has found under `name` was last modified."""
        return {}


class BucketView(WorkdirView):
    """The view of a workdir in a bucket, whose objects are checked by their listed stamps."""

    workdir: BucketWorkdir

    def __init__(self, location: str, transfers: Transfers, local: Contents) -> None:
        super().__init__(BucketWorkdir(location, transfers), Contents(str, local.records[0]))
        self.contents.remote = Remote(transfers, *self.contents.records, {})

    def stock(self, name: str, folder: str) -> Stock:
        url = f"{self.location}/{name}"
        objects = {entry.location[len(url) + 1 :]: entry for entry in self.workdir.measured[name]}
        return bucket_stock(folder, url, objects, self.contents)

    def times(self, name: str) -> dict[str, float]:
        entries = self.workdir.measured[name] if self.location.startswith("ssh://") else ()
        return {e.location: int(e.stamp.split(":")[1]) / 1e9 for e in entries if ":" in e.stamp}
