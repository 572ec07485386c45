project_id: lab-project
region: us-east1
task_count: 2
job_prefix: render-
task_count: 12
parallelism: 4

machine_type: n1-highmem-16
accelerator: {type: nvidia-l4, count: 2}
install_gpu_drivers: y
cpu_milli: 4000
memory_mib: 16384
boot_disk_mib: 0

script_text: not this
container:
  image_uri: example.org/frames:1.10
  entry_point: /bin/sh
  commands: [-c, 'render --frame "$BATCH_TASK_INDEX"', 007, no]

volumes:
  - {bucket_name: lab-scenes/2024/, gcs_path: /mnt/disks/scenes}
  - {bucket_name: "gs://lab-frames", gcs_path: /mnt/disks/frames}
nfs_server: 10.0.0.2
nfs_path: /mnt/disks/cache

network: lab
subnetwork: east
allowed_locations: [zones/us-east1-b, zones/us-east1-c]
labels: {team: film, version: 1_2}
