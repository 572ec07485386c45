"""The log of calls to a provider, from which a first run on a cloud can be debugged."""

import logging
import re

import pytest

from batchyard import Batch
from batchyard.backends.abilities import DEFAULT_IMAGE


@pytest.mark.slow
@pytest.mark.xdist_group("aws")
def test_the_log_has_each_call_in_the_providers_words_and_no_secret(aws, sqs, project, caplog):
    caplog.set_level(logging.DEBUG, "batchyard.provider")
    aws.configure(image=DEFAULT_IMAGE, worker_lease="1h")
    variable = {"name": "TOKEN", "value": "hunter2"}
    overrides = {"container": {"environment": [variable]}}
    batch = Batch("logged")
    batch.shell("echo $word", env={"word": "hunter2"}, settings={"overrides": overrides})
    batch.shell("true", image="absent", settings={"workers": 0, "self_staging": True})
    batch.run(workers=1, check=False)
    log = "\n".join(r.getMessage() for r in caplog.records if r.name == "batchyard.provider")
    assert "hunter2" in str(aws.sent("RegisterJobDefinition"))
    assert "hunter2" not in log
    for id in aws.batch.jobs:
        assert re.search(
            rf"batch:SubmitJob .*jobQueue=main.* answered in [\d.]+s: .*jobId={id}", log
        )
        assert re.search(rf"AWS Batch: submit .*attempt_keys=\[\w+-\d+\].*: {id}", log)
    assert re.search(r"batch:DescribeJobs .*status=FAILED.*CannotPull", log)
    assert re.search(r"AWS Batch: poll .*phase=ended status=setup message=its image cannot", log)
    assert re.search(r"sqs:CreateQueue .*QueueName=batchyard-", log)
    assert re.search(r"queue batchyard-\w+: put .* answered", log)
