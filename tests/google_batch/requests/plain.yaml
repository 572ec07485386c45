name: Plain 1
jobs:
  on-vm:
    each: {count: 3}
    run: echo "$index"
  function:
    python: "os:getpid"
