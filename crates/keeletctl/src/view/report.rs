//! `keeletctl doctor` and `keeletctl bundle`.

use crate::{
    bundle::Written,
    doctor::{Level, Report},
    text::{Line, Style, hanging, plain},
    units::count,
};

/// `subject` is what keelet would take over.
pub(crate) fn page(report: &Report, subject: &str, columns: Option<usize>) -> Vec<Line> {
    let mut lines = Vec::new();
    for finding in &report.findings {
        let level = match finding.level {
            Level::Ok => Style::Good.of("ok"),
            Level::Warning => Style::Warning.of("warning"),
            Level::Blocker => Style::Bad.of("BLOCKER"),
        };
        let label = level.left(9).then(plain(finding.check.name()).left(13));
        lines.extend(hanging(label, Style::Plain, &finding.message, columns));
    }
    let tally = |level| report.findings.iter().filter(|finding| finding.level == level).count();
    let (blockers, warnings) = (count(tally(Level::Blocker), "blocker"), count(tally(Level::Warning), "warning"));
    let verdict = match report.blocked {
        true => format!("keelet cannot take {subject} over yet: {blockers}, {warnings}."),
        false => format!("Nothing found blocks a swap: {warnings}."),
    };
    lines.extend([Line::default(), Style::Bold.of(verdict)]);
    lines
}

pub(crate) fn bundle(written: &Written, columns: Option<usize>) -> Vec<Line> {
    let mut lines = Vec::new();
    for why in &written.missing {
        lines.extend(hanging(Style::Warning.of("missing").left(9), Style::Plain, why, columns));
    }
    let advice = "Secrets of known forms are masked: read it before you share it.";
    lines.push(plain(format!("Wrote {}. {advice}", written.path)));
    lines
}
