//! Feature gates. `gates.txt` has all that the kubelet knows, and the lists here say what keelet does about them.

use crate::{Error, table, values::Values};

const KEY: &str = "featureGates";

/// A change to any gate that is neither here nor refused is ignored with a warning.
pub(crate) const HONOURED: [(&str, &str); 19] = [
    ("CPUManagerPolicyAlphaOptions", "Allows nothing: the alpha options are refused."),
    ("CPUManagerPolicyBetaOptions", "Allows the beta options of the static CPU policy."),
    ("ContainerCheckpoint", "The node's API checkpoints containers."),
    ("CustomCPUCFSQuotaPeriod", "Allows cpuCFSQuotaPeriod."),
    ("ExecProbeTimeout", "Exec probes fail at their timeout."),
    ("GracefulNodeShutdown", "Allows shutdownGracePeriod."),
    ("GracefulNodeShutdownBasedOnPodPriority", "Allows shutdownGracePeriodByPodPriority."),
    ("ImageMaximumGCAge", "Allows imageMaximumGCAge."),
    ("ImageVolume", "Pods may mount images."),
    ("KubeletCrashLoopBackOffMax", "Allows crashLoopBackOff.maxContainerRestartPeriod."),
    ("KubeletFineGrainedAuthz", "/pods, /healthz and /configz have subresources of their own."),
    ("KubeletPSI", "Statistics include pressure stall information."),
    ("LoggingBetaOptions", "Allows the JSON log format."),
    ("PodLogsQuerySplitStreams", "A log request may ask for stdout or stderr alone."),
    ("PreventStaticPodAPIReferences", "Static pods that refer to API objects are refused."),
    ("QOSReserved", "qosReserved takes effect."),
    ("RotateKubeletServerCertificate", "Allows serverTLSBootstrap."),
    ("TopologyManagerPolicyAlphaOptions", "Allows nothing: there are no alpha options."),
    ("TopologyManagerPolicyBetaOptions", "Allows nothing: there are no beta options."),
];

/// Gates that are off by default, and that promise a protection which keelet does not give.
pub(crate) const REFUSED: [(&str, &str); 1] =
    [("KubeletEnsureSecretPulledImages", "Pods could use images that other pods' credentials pulled.")];

/// The gate's default, and the gate that switches its whole stage, if one does.
pub(crate) fn find(name: &str) -> Option<(bool, Option<&'static str>)> {
    if matches!(name, "AllAlpha" | "AllBeta") {
        return Some((false, None));
    }
    let (heading, _) = table::rows(include_str!("gates.txt")).find(|(_, row)| row.split(' ').any(|it| it == name))?;
    let (stage, default) = heading.split_once(' ')?;
    let whole_stage = match stage {
        "alpha" => Some("AllAlpha"),
        "beta" => Some("AllBeta"),
        _ => None,
    };
    Some((default == "true", whole_stage))
}

pub(crate) fn is_on(values: &Values, name: &str) -> bool {
    let given = |name: &str| values.get(KEY).get(name)?.as_bool();
    let (default, whole_stage) = find(name).unwrap_or_default();
    given(name).or_else(|| given(whole_stage?)).unwrap_or(default)
}

/// Refuses the setting `key` if it is `used` while its gate is off.
pub(crate) fn allow(values: &Values, used: bool, key: &str, gate: &str) -> Result<(), Error> {
    values.require(!used || is_on(values, gate), key, &format!("needs the feature gate {gate}"))
}

pub(crate) fn check(values: &Values) -> Result<(), Error> {
    for (name, reason) in REFUSED {
        values.require(!is_on(values, name), KEY, &format!("{name} is not supported. {reason}"))?;
    }
    for (name, value) in values.entries(KEY) {
        let (default, _) = find(name).ok_or_else(|| values.error(KEY, &format!("unrecognized feature gate {name}")))?;
        if matches!(name, "AllAlpha" | "AllBeta") {
            values.warn(KEY, &format!("{name}={value} switches only the gates that keelet honours."));
        } else if *value != default && !HONOURED.iter().any(|(honoured, _)| *honoured == name) {
            values.warn(KEY, &format!("{name}={value} is ignored. keelet behaves as with {default}."));
        }
    }
    Ok(())
}
