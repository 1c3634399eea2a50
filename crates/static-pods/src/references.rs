//! A static pod may not depend on an API object: it must run with the API server down.

use crate::{field::Field, problem::Findings};

/// Paths from the spec, and the kind of object that each names.
const REFERENCES: [(&str, &str); 19] = [
    ("serviceAccountName", "serviceaccounts"),
    ("imagePullSecrets.*.name", "secrets"),
    ("initContainers|containers.*.envFrom.*.secretRef", "secrets"),
    ("initContainers|containers.*.env.*.valueFrom.secretKeyRef", "secrets"),
    ("initContainers|containers.*.envFrom.*.configMapRef", "configmaps"),
    ("initContainers|containers.*.env.*.valueFrom.configMapKeyRef", "configmaps"),
    ("volumes.*.secret|azureFile", "secrets"),
    ("volumes.*.cephfs|cinder|flexVolume|iscsi|rbd|scaleIO|storageos.secretRef", "secrets"),
    ("volumes.*.configMap", "configmaps"),
    ("volumes.*.csi", "csidrivers (via CSI volumes)"),
    ("volumes.*.glusterfs", "endpoints (via glusterFS volumes)"),
    ("volumes.*.persistentVolumeClaim", "persistentvolumeclaims"),
    ("volumes.*.ephemeral", "persistentvolumeclaims (via ephemeral volumes)"),
    ("volumes.*.projected.sources.*.secret", "secrets"),
    ("volumes.*.projected.sources.*.configMap", "configmaps"),
    ("volumes.*.projected.sources.*.serviceAccountToken", "serviceaccounts (via projected volumes)"),
    ("volumes.*.projected.sources.*.podCertificate", "podcertificates"),
    ("volumes.*.projected.sources.*.clusterTrustBundle", "clustertrustbundles"),
    ("resourceClaims.*", "resourceclaims"),
];

/// `lenient` lets through what the kubelet does with `PreventStaticPodAPIReferences` off.
pub(crate) fn refuse(spec: &Field<'_>, lenient: bool, findings: &mut Findings) {
    for (pattern, objects) in REFERENCES {
        if !lenient || matches!(objects, "clustertrustbundles" | "resourceclaims") {
            for field in spec.find(pattern) {
                findings.error(&field.path, format_args!("static pods may not reference {objects}"));
            }
        }
    }
}
