# Like the smallest configs in use: it asks for more memory than its machine has.
project_id: "lab-project"
region: "europe-west4"

job_prefix: 'greet-'
machine_type: "e2-standard-2"

task_count: 3
parallelism: 2
task_count_per_node: 2 # two share a machine
memory_mib: 102400

script_text: |
  #!/bin/bash

  words=(task "${BATCH_TASK_INDEX}" of "$BATCH_TASK_COUNT")
  echo "${words[@]}$NOT_SET" | tee -a "${LEDGER:-/dev/null}"
