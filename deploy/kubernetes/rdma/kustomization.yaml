# The same manifests, for hosts with RDMA. Keep the one that you want:
#   kubectl kustomize --load-restrictor LoadRestrictionsNone deploy/kubernetes/rdma | kubectl apply -f -
resources:
  - ../job.yaml
  - ../statefulset.yaml
patches:
  - path: patch.yaml
    target: { kind: Job|StatefulSet }
