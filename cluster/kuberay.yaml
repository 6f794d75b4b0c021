# A head, CPU nodes that prepare and read, and GPU nodes that train. Needs KubeRay 1.6 or newer.
# Change the image to where you pushed cluster/Dockerfile's, give both service accounts access to
# your bucket, and uncomment the trainers' lines for your network. See docs/cluster-setup.md.
#   kubectl apply -f cluster/kuberay.yaml
#   export RAY_AUTH_TOKEN=$(kubectl get secret ctrdist -o jsonpath='{.data.auth_token}' | base64 -d)
#   kubectl port-forward service/ctrdist-head-svc 8265

# Two accounts, as KubeRay lets the head's change the cluster.
apiVersion: v1
kind: ServiceAccount
metadata: {name: ctrdist-head}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: ctrdist-worker}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ctrdist
spec:
  rayVersion: "2.61.0"  # as the image's RAY_VERSION
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
  # The driver runs on the head, so keep the head off spot nodes.
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"}
    template:
      metadata:
        annotations: &stay  # or the node autoscaler may move the pod to pack nodes tighter
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        serviceAccountName: ctrdist-head
        restartPolicy: Never
        containers:
          - name: ray
            image: &image ctrdist:0.1.0
            resources:
              limits: {cpu: "8", memory: 32Gi}
  workerGroupSpecs:
    - groupName: data
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: ctrdist-worker
          restartPolicy: Never
          tolerations:
            - &gke-spot {key: cloud.google.com/gke-spot, operator: Exists}
            - &aks-spot {key: kubernetes.azure.com/scalesetpriority, operator: Exists}
          containers:
            - name: ray
              image: *image
              resources:
                limits: {cpu: "30", memory: 56Gi}
    - groupName: trainers
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      rayStartParams: {}
      template:
        metadata: {annotations: *stay}
        spec:
          serviceAccountName: ctrdist-worker
          restartPolicy: Never
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists}
            - *gke-spot
            - *aks-spot
          containers:
            - name: ray
              image: *image
              resources:
                limits:
                  cpu: "90"
                  memory: 900Gi
                  nvidia.com/gpu: "8"
                  # Without one of these, NCCL uses TCP between nodes.
                  # EFA on a p5.48xlarge, with the image built with NETWORK=efa:
                  # vpc.amazonaws.com/efa: "32"
                  # hugepages-2Mi: 5120Mi
                  # InfiniBand or RoCE, by the name that your RDMA device plugin gives it:
                  # rdma/rdma_shared_device_a: "1"
