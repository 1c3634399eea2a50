//! The part of the API's validation that decides whether and how a pod runs. It refuses nothing that the API accepts.

mod container;
mod rule;

use std::collections::HashSet;

use keelet_model::annotation;

use self::rule::Rule::{self, *};
use crate::{field::Field, problem::Findings};

const ANNOTATIONS_LIMIT: usize = 256 << 10;
const ID: Rule = Between(0, i32::MAX as i64);
const MODE: Rule = Between(0, 0o777);
const HOST_PATH_TYPES: &str = "|DirectoryOrCreate|Directory|FileOrCreate|File|Socket|CharDevice|BlockDevice";

/// Paths are as for [`Field::find`].
type Rules = &'static [(&'static str, Rule)];

const SPEC: Rules = &[
    ("restartPolicy", OneOf("Always|OnFailure|Never")),
    ("dnsPolicy", OneOf("ClusterFirst|ClusterFirstWithHostNet|Default|None")),
    ("dnsConfig.nameservers.*", IpAddress),
    ("dnsConfig.options.*", Has("name")),
    ("hostname|subdomain", Label),
    ("priorityClassName|runtimeClassName", Subdomain),
    ("activeDeadlineSeconds", Between(1, i32::MAX as i64)),
    ("hostAliases.*", Has("ip")),
    ("hostAliases.*.ip", IpAddress),
    ("hostAliases.*.hostnames.*", Subdomain),
    ("os.name", OneOf("linux|windows")),
    ("nodeSelector", Labels),
    ("readinessGates.*.conditionType", QualifiedName),
    ("tolerations.*.key", QualifiedName),
    ("tolerations.*.operator", OneOf("Equal|Exists|Lt|Gt")),
    ("tolerations.*.effect", OneOf("NoSchedule|PreferNoSchedule|NoExecute")),
    ("ephemeralContainers.*", Forbidden("cannot be set on a static pod")),
    ("schedulingGates.*", Forbidden("cannot be set on a pod that has a node")),
    ("securityContext.fsGroup", ID),
    ("securityContext.supplementalGroups.*", ID),
    ("securityContext.fsGroupChangePolicy", OneOf("Always|OnRootMismatch")),
    ("securityContext.supplementalGroupsPolicy", OneOf("Merge|Strict")),
    ("securityContext.seLinuxChangePolicy", OneOf("Recursive|MountOption")),
    ("securityContext.sysctls.*", Has("name")),
    ("securityContext.sysctls.*.name", SysctlName),
];

/// Common to the pod's security context and a container's.
const SECURITY: Rules = &[
    ("runAsUser|runAsGroup", ID),
    ("seccompProfile|appArmorProfile", Has("type")),
    ("seccompProfile|appArmorProfile.type", OneOf("Localhost|RuntimeDefault|Unconfined")),
    ("seccompProfile.localhostProfile", RelativePath),
];

const VOLUME: Rules = &[
    ("name", Label),
    ("hostPath", Has("path")),
    ("hostPath.path", NoBackstep),
    ("hostPath.type", OneOf(HOST_PATH_TYPES)),
    ("emptyDir.sizeLimit", NotNegative),
    ("nfs", Has("server|path")),
    ("image", Has("reference")),
    ("downwardAPI|projected|secret|configMap.defaultMode", MODE),
];

const VOLUME_FILE: Rules = &[
    ("path", RelativePath),
    ("mode", MODE),
    ("fieldRef", Has("fieldPath")),
    (
        "fieldRef.fieldPath",
        FieldPath("metadata.name|metadata.namespace|metadata.uid|metadata.labels|metadata.annotations"),
    ),
    ("resourceFieldRef", Has("containerName|resource")),
    ("resourceFieldRef.resource", ResourcePath),
];

const METADATA: Rules = &[("name", PodName), ("namespace", Label), ("labels", Labels)];

/// `pod` has passed through [`crate::conform`].
pub(crate) fn pod(pod: &Field<'_>, findings: &mut Findings) {
    let mut check = Check(findings);
    check.metadata(&pod.get("metadata"));
    check.spec(&pod.get("spec"));
}

struct Check<'a>(&'a mut Findings);

impl Check<'_> {
    fn apply(&mut self, field: &Field<'_>, rules: Rules) {
        for (pattern, rule) in rules {
            for found in field.find(pattern) {
                rule.check(&found, self.0);
            }
        }
    }

    fn refuse_if(&mut self, wrong: bool, field: &Field<'_>, cause: &str) {
        if wrong {
            self.0.error(&field.path, cause);
        }
    }

    fn unique(&mut self, fields: &[Field<'_>]) {
        let mut seen = HashSet::new();
        for field in fields.iter().filter(|field| !seen.insert(field.text())) {
            self.0.error(&field.path, format_args!("{:?} is used twice", field.text()));
        }
    }

    fn metadata(&mut self, metadata: &Field<'_>) {
        Has("name").check(metadata, self.0);
        self.apply(metadata, METADATA);
        let annotations = metadata.get("annotations");
        let mut size = 0;
        for (key, value) in annotations.entries() {
            size += key.len() + value.text().len();
            self.refuse_if(!rule::is_qualified_name(&key.to_lowercase()), &value, "is not a valid annotation key");
            self.refuse_if(key == annotation::MIRROR, &value, "marks a mirror pod, which cannot be run: remove it");
        }
        self.refuse_if(size > ANNOTATIONS_LIMIT, &annotations, "may hold at most 256 KiB");
    }

    fn spec(&mut self, spec: &Field<'_>) {
        self.apply(spec, SPEC);
        self.security(&spec.get("securityContext"));
        self.resources(&spec.get("resources"));
        self.unique(&spec.find("securityContext.sysctls.*.name"));
        self.unique(&spec.find("volumes.*.name"));
        for volume in spec.find("volumes.*") {
            self.volume(&volume);
        }
        self.containers(spec);

        let nameservers = spec.get("dnsConfig").get("nameservers");
        let count = nameservers.items().len();
        self.refuse_if(
            count == 0 && spec.get("dnsPolicy").text() == "None",
            &nameservers,
            "is required with dnsPolicy None",
        );
        self.refuse_if(count > 3, &nameservers, "may hold at most 3 servers");
        let shared = spec.get("shareProcessNamespace");
        self.refuse_if(shared.is_true() && spec.get("hostPID").is_true(), &shared, "cannot be set with hostPID");
        for namespace in spec.find("hostNetwork|hostPID|hostIPC") {
            self.refuse_if(*spec.get("hostUsers").value == false, &namespace, "cannot be set when hostUsers is false");
        }
        for toleration in spec.find("tolerations.*") {
            let (operator, value) = (toleration.get("operator"), toleration.get("value"));
            let exists = operator.text() == "Exists";
            self.refuse_if(
                !exists && !toleration.get("key").is_set(),
                &operator,
                "must be Exists when the key is empty",
            );
            self.refuse_if(exists && value.is_set(), &value, "must be empty when the operator is Exists");
        }
    }

    fn security(&mut self, context: &Field<'_>) {
        self.apply(context, SECURITY);
        for profile in context.find("seccompProfile|appArmorProfile") {
            let (name, is_local) = (profile.get("localhostProfile"), profile.get("type").text() == "Localhost");
            self.refuse_if(name.is_set() != is_local, &name, "must be set if, and only if, the type is Localhost");
        }
    }

    fn volume(&mut self, volume: &Field<'_>) {
        Has("name").check(volume, self.0);
        self.apply(volume, VOLUME);
        let sources = volume.entries().iter().filter(|(key, _)| *key != "name").count();
        self.refuse_if(sources > 1, volume, "may not have more than one volume type");
        for file in
            [volume.find("downwardAPI.items.*"), volume.find("projected.sources.*.downwardAPI.items.*")].concat()
        {
            Has("path").check(&file, self.0);
            ExactlyOne("fieldRef|resourceFieldRef").check(&file, self.0);
            self.apply(&file, VOLUME_FILE);
            self.refuse_if(file.get("path").text().starts_with(".."), &file.get("path"), "must not start with '..'");
        }
    }
}
