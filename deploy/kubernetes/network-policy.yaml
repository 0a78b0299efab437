# Ray's token guards Ray's ports, but torch's process groups have no authentication at all.
# So only the cluster's own pods, and the operator, may connect to them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: relight
spec:
  podSelector:
    matchLabels: {ray.io/cluster: relight}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: relight}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
