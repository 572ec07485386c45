#!/bin/bash
# One Kubernetes node, as the first process of new network, mount and PID namespaces. It works in the
# current folder, and ends with all its processes and mounts when its standard input does.
# Arguments: the registry's port, the administrator's token, the control group for pods, and how many
# times each core counts.
set -euo pipefail
[ $$ = 1 ]
registry=$1 token=$2 group=$3 times=$4
export KUBECONFIG=$PWD/admin.yaml

ip link set lo up
ip addr add 10.99.0.1/32 dev lo
# The kubelet would set these for the whole machine.
for each in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=${each%=*}
    echo "${each#*=}" >"sysctl.${file##*/}"
    mount --bind "sysctl.${file##*/}" "/proc/sys/$file"
done
mkdir -p log etcd
for folder in /run /var/lib /var/log etcd; do mount -t tmpfs none $folder; done
# The kubelet counts each core once for each NUMA node that lists it. So it can be shown more cores.
mount -t tmpfs none /sys/devices/system/node
for ((n = 0; n < times; n++)); do
    mkdir /sys/devices/system/node/node$n
    ln -s /sys/devices/system/cpu/cpu[0-9]* /sys/devices/system/node/node$n
    echo "Node $n MemTotal: 1048576 kB" >/sys/devices/system/node/node$n/meminfo
done
mount --make-rshared /
findmnt -nro TARGET -t cgroup,cgroup2 | while read -r top; do mkdir -p "$top/$group"; done

start() { "$@" &>"log/$1" </dev/null & }
openssl genrsa -out accounts.key 2048
echo "$token,admin,admin,system:masters" >tokens.csv
cat >admin.yaml <<END
current-context: c
contexts: [{name: c, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:6443", certificate-authority: pki/apiserver.crt}}]
users: [{name: u, user: {token: "$token"}}]
END
cat >containerd.toml <<END
version = 2
root = "$PWD/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/busybox:pause"
restrict_oom_score_adj = true
cni.conf_dir = "$PWD/cni"
registry.config_path = "$PWD/registries"
END
# As the server itself. After a mere mirror, containerd would go on to try Docker Hub.
mkdir -p registries/docker.io
printf 'server = "%s"\n[host."%s"]\n' "http://127.0.0.1:$registry"{,} >registries/docker.io/hosts.toml
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 10.99.0.1
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
oomScoreAdj: 0
cgroupRoot: /$group
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
registryPullQPS: 0
evictionHard: {memory.available: 100Mi}
END
start etcd --data-dir etcd/data
start containerd -c containerd.toml
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=pki --bind-address=127.0.0.1 \
    --advertise-address=10.99.0.1 --token-auth-file=tokens.csv --authorization-mode=RBAC \
    --service-account-{key-file=accounts.key,signing-key-file=accounts.key,issuer=test} \
    --service-cluster-ip-range=10.98.0.0/24 --disable-admission-plugins=TaintNodesByCondition
touch started

read -r _ # The API server is ready.
controllers=job,garbagecollector,podgc,ttl-after-finished,serviceaccount,resourcequota
controllers+=,persistentvolume-binder,root-ca-cert-publisher
start kube-controller-manager --kubeconfig=admin.yaml --leader-elect=false --secure-port=0 \
    --root-ca-file=pki/apiserver.crt --controllers=$controllers
start kube-scheduler --kubeconfig=admin.yaml --leader-elect=false --secure-port=0
start kubelet --kubeconfig=admin.yaml --config=kubelet.yaml --root-dir="$PWD/kubelet" \
    --hostname-override=node1 --node-ip=10.99.0.1
read -r _
