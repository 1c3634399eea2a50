//! `--help`.

use std::fmt::Write;

use keelet_model::{VERSION, release::KubeletVersion};

use crate::{
    RELEASE_FILE, RELEASE_VARIABLE,
    kind::Kind,
    table::{self, LEGACY_DEFAULTS, Support},
};

pub(crate) fn usage(version: KubeletVersion) -> String {
    let mut text = format!(
        "keelet {VERSION} runs a Kubernetes node's pods, in place of the kubelet ({version}).

Usage:
  keelet [flags]

Example:
  keelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf

Flags win over --config-dir, which wins over --config.
${RELEASE_VARIABLE}, or else {RELEASE_FILE}, names the Kubernetes release to follow.

  -h, --help
        Print this and exit.
  --version
        Print the version and exit.
"
    );
    let mut section = "";
    for setting in table::settings(version.release).filter(|setting| !setting.flag.is_empty()) {
        if section != setting.section {
            section = setting.section;
            let _ = writeln!(text, "\n{section}:");
        }
        let value = match setting.kind {
            Kind::Bool => String::new(),
            Kind::Choice => format!(" {}", setting.limits.replace(' ', "|")),
            _ => format!(" {}", setting.kind_name),
        };
        let support = match setting.support {
            Support::Honoured => "",
            Support::Ignored => "Ignored. ",
            Support::Refused => "Refused. ",
        };
        let _ = write!(text, "  --{}{value}\n        {support}{}", setting.flag, setting.about);
        let _ = match LEGACY_DEFAULTS.iter().find(|(field, _)| *field == setting.field) {
            Some((_, legacy)) => writeln!(text, " (default {legacy}; with --config, {})", setting.default),
            None if matches!(setting.default, "" | "false") || !support.is_empty() => writeln!(text),
            None => writeln!(text, " (default {})", setting.default),
        };
    }
    text
}
