name: everything
jobs:
  call:
    each: {count: 3}
    run: call "$index"
    image: example.org/caller:1
    cpu: 2.5
    memory: 4GiB
    disk: 100GiB
    gpus: 0.5
    spot: true
    mounts: ["REF=gs://genomes/hg38:ro", "nfs://10.0.0.2/share:/shared"]
    cwd: gs://my-bucket/study
    secrets: {TOKEN: "gcp:token", key.json: "gcp:projects/other/secrets/key/versions/3"}
