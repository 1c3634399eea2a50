//! The validation of containers.

use std::collections::HashSet;

use super::{
    Check, Rules,
    rule::{self, Rule::*, quantity},
};
use crate::field::Field;

const PROBES: &str = "livenessProbe|readinessProbe|startupProbe";
const VARIABLE_FIELDS: &str = "metadata.name|metadata.namespace|metadata.uid|spec.nodeName|spec.host|\
    spec.serviceAccountName|status.hostIP|status.hostIPs|status.podIP|status.podIPs";

const CONTAINER: Rules = &[
    ("name", Label),
    ("imagePullPolicy", OneOf("Always|IfNotPresent|Never")),
    ("terminationMessagePolicy", OneOf("File|FallbackToLogsOnError")),
    ("restartPolicy", OneOf("Always|OnFailure|Never")),
    ("restartPolicyRules.*", Has("action")),
    ("restartPolicyRules.*", Has("exitCodes")),
    ("restartPolicyRules.*.action", OneOf("Restart|RestartAllContainers")),
    ("restartPolicyRules.*.exitCodes", Has("operator")),
    ("restartPolicyRules.*.exitCodes.operator", OneOf("In|NotIn")),
    ("ports.*", Has("containerPort")),
    ("ports.*.name|containerPort|hostPort", Port),
    ("ports.*.protocol", OneOf("TCP|UDP|SCTP")),
    ("env.*", Has("name")),
    ("env.*.name", VariableName),
    ("env.*.valueFrom", ExactlyOne("fieldRef|resourceFieldRef|configMapKeyRef|secretKeyRef|fileKeyRef")),
    ("env.*.valueFrom.fieldRef", Has("fieldPath")),
    ("env.*.valueFrom.fieldRef.apiVersion", OneOf("v1")),
    ("env.*.valueFrom.fieldRef.fieldPath", FieldPath(VARIABLE_FIELDS)),
    ("env.*.valueFrom.resourceFieldRef", Has("resource")),
    ("env.*.valueFrom.resourceFieldRef.resource", ResourcePath),
    ("env.*.valueFrom.fileKeyRef.path", NoBackstep),
    ("envFrom.*", ExactlyOne("configMapRef|secretRef")),
    ("volumeMounts.*", Has("name|mountPath")),
    ("volumeMounts.*.subPath|subPathExpr", RelativePath),
    ("volumeMounts.*.mountPropagation", OneOf("None|HostToContainer|Bidirectional")),
    ("volumeMounts.*.recursiveReadOnly", OneOf("Disabled|IfPossible|Enabled")),
    ("volumeDevices.*", Forbidden("needs a persistent volume claim, which a static pod cannot have")),
    ("resizePolicy.*.resourceName", OneOf("cpu|memory")),
    ("resizePolicy.*.restartPolicy", OneOf("NotRequired|RestartContainer")),
    ("securityContext.procMount", OneOf("Default|Unmasked")),
    (PROBES, ExactlyOne("exec|httpGet|tcpSocket|grpc")),
    ("livenessProbe|startupProbe.successThreshold", Between(1, 1)),
    ("livenessProbe|startupProbe.terminationGracePeriodSeconds", Between(1, i64::MAX)),
    ("readinessProbe.terminationGracePeriodSeconds", Forbidden("cannot be set on a readiness probe")),
    ("lifecycle.postStart|preStop", ExactlyOne("exec|httpGet|tcpSocket|sleep")),
];

/// Common to probes and hooks.
const HANDLER: Rules = &[
    ("initialDelaySeconds|timeoutSeconds|periodSeconds|successThreshold|failureThreshold", NotNegative),
    ("exec", Has("command")),
    ("httpGet|tcpSocket|grpc", Has("port")),
    ("httpGet|tcpSocket|grpc.port", Port),
    ("httpGet.scheme", OneOf("HTTP|HTTPS")),
    ("httpGet.httpHeaders.*", Has("name")),
    ("httpGet.httpHeaders.*.name", HeaderName),
    ("sleep.seconds", NotNegative),
];

impl Check<'_> {
    pub(super) fn containers(&mut self, spec: &Field<'_>) {
        self.refuse_if(spec.find("containers.*").is_empty(), &spec.get("containers"), "is required");
        self.unique(&spec.find("initContainers|containers.*.name"));
        let volumes: HashSet<_> = spec.find("volumes.*.name").iter().map(Field::text).collect();
        for container in spec.find("initContainers|containers.*") {
            self.container(&container);
            self.mounts(&container, &volumes);
        }
        for init in spec.find("initContainers.*").iter().filter(|init| init.get("restartPolicy").text() != "Always") {
            for field in [init.find(PROBES), init.find("lifecycle")].concat() {
                self.0.error(&field.path, "may not be set for init containers without restartPolicy: Always");
            }
        }
        let (mut taken, host_network) = (HashSet::new(), spec.get("hostNetwork").is_true());
        for port in spec.find("containers.*.ports.*") {
            let host = port.get("hostPort");
            let key = (port.get("protocol").text(), port.get("hostIP").text(), host.number());
            self.refuse_if(host.is_set() && !taken.insert(key), &host, "is used twice");
            let differs = host_network && host.value != port.get("containerPort").value;
            self.refuse_if(differs, &host, "must match containerPort when hostNetwork is true");
        }
    }

    fn container(&mut self, container: &Field<'_>) {
        Has("name|image").check(container, self.0);
        self.apply(container, CONTAINER);
        self.unique(&container.find("ports.*.name"));
        self.resources(&container.get("resources"));
        let image = container.get("image");
        self.refuse_if(image.text().trim() != image.text(), &image, "must not begin or end with white space");
        for handler in [container.find(PROBES), container.find("lifecycle.postStart|preStop")].concat() {
            self.apply(&handler, HANDLER);
        }
        for variable in container.find("env.*") {
            let both = variable.find("value|valueFrom").len() > 1;
            self.refuse_if(both, &variable.get("valueFrom"), "cannot be set together with value");
        }
        let context = container.get("securityContext");
        self.security(&context);
        let escalation = context.get("allowPrivilegeEscalation");
        let contradicts = *escalation.value == false && context.get("privileged").is_true();
        self.refuse_if(contradicts, &escalation, "cannot be false in a privileged container");
    }

    fn mounts(&mut self, container: &Field<'_>, volumes: &HashSet<&str>) {
        self.unique(&container.find("volumeMounts.*.mountPath"));
        for name in container.find("volumeMounts.*.name").iter().filter(|name| !volumes.contains(name.text())) {
            self.0.error(&name.path, format_args!("there is no volume named {}", name.value));
        }
        let privileged = container.get("securityContext").get("privileged").is_true();
        for mount in container.find("volumeMounts.*") {
            let (propagation, recursive) = (mount.get("mountPropagation"), mount.get("recursiveReadOnly"));
            self.refuse_if(
                mount.find("subPath|subPathExpr").len() > 1,
                &mount,
                "cannot have both subPath and subPathExpr",
            );
            let shares = propagation.text() == "Bidirectional";
            self.refuse_if(shares && !privileged, &propagation, "can be Bidirectional only in a privileged container");
            let sealed = mount.get("readOnly").is_true() && matches!(propagation.text(), "" | "None");
            let wanted = matches!(recursive.text(), "Enabled" | "IfPossible");
            self.refuse_if(wanted && !sealed, &recursive, "needs readOnly, and no mountPropagation");
        }
    }

    pub(super) fn resources(&mut self, resources: &Field<'_>) {
        for (name, amount) in resources.find("limits|requests").iter().flat_map(Field::entries) {
            NotNegative.check(&amount, self.0);
            let known = rule::is_standard_resource(name) || (name.contains('/') && rule::is_qualified_name(name));
            self.refuse_if(!known, &amount, "is not cpu, memory, ephemeral-storage, hugepages-SIZE or DOMAIN/NAME");
        }
        for (name, request) in resources.get("requests").entries() {
            let limit = resources.get("limits").get(name);
            if keelet_model::resources::is_extended(name) || keelet_model::resources::hugepage_size(name).is_some() {
                self.refuse_if(
                    !limit.is_set() || quantity(&request) != quantity(&limit),
                    &request,
                    "must equal its limit",
                );
            } else {
                self.refuse_if(
                    limit.is_set() && quantity(&request) > quantity(&limit),
                    &request,
                    "must not exceed its limit",
                );
            }
        }
    }
}
