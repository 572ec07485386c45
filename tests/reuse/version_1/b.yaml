jobs:
  copy:
    inputs: {i: in.txt}
    outputs: {o: out.txt}
    run: cp "$i" "$o"
