# A head, CPU nodes that prepare and read, and GPU nodes that train. Needs KubeRay 1.6 or newer.
# Change the image to where you pushed cluster/Dockerfile's. The pods need access to your bucket.
#   kubectl apply -f cluster/kuberay.yaml
#   export RAY_AUTH_TOKEN=$(kubectl get secret ctrdist -o jsonpath='{.data.auth_token}' | base64 -d)
#   kubectl port-forward service/ctrdist-head-svc 8265
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ctrdist
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
  # The driver runs on the head, so keep the head off spot nodes.
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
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
      replicas: 2
      minReplicas: 0
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists}
            - *gke-spot
            - *aks-spot
          containers:
            - name: ray
              image: *image
              resources:
                limits: {cpu: "90", memory: 900Gi, nvidia.com/gpu: "8"}
