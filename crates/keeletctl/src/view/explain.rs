//! `keeletctl explain`.

use keelet_model::Timestamp;
use keelet_model::control::{Explanation, Incident, Span, SpanOutcome, Waiting};

use crate::{
    text::{self, Line, Style, hanging, plain, spaces},
    units,
};

/// A pause this long starts a new waterfall, or a start would shrink to nothing beside a stop days later.
const PAUSE_MILLIS: i128 = 10_000;
/// What a step's indent, offset and duration take.
const FIGURES: usize = 21;
const LONGEST_BAR: usize = 40;
const SHORTEST_BAR: usize = 10;

pub(crate) fn page(explanation: &Explanation, now: Timestamp, columns: Option<usize>) -> Vec<Line> {
    let pod = &explanation.pod;
    let label = |name: &str| plain(name).left(10);
    let restarts = units::count(pod.restarts as usize, "restart");
    let mut lines = vec![
        label("Pod:").then(Style::Bold.of(format!("{}/{}", pod.namespace, pod.name))),
        label("UID:").then(plain(format!("{} (source: {})", pod.uid, super::source(pod)))),
        label("State:").then(super::state(pod)).then(plain(format!(", {} ready, {restarts}", super::ready(pod)))),
        label("Created:").then(plain(units::ago(pod.since, now))),
    ];
    lines.extend(explanation.verdict.iter().flat_map(|text| hanging(label("Verdict:"), Style::Bad, text, columns)));

    let mut sections: Vec<_> = pod.waiting_for.iter().map(|waiting| wait(waiting, now, columns)).collect();
    if sections.is_empty() {
        sections.push(vec![plain("It is not waiting for anything.")]);
    }
    sections.extend(bursts(&explanation.timeline).into_iter().map(|spans| waterfall(&spans, now, columns)));
    if !explanation.incidents.is_empty() {
        sections.push(incidents(&explanation.incidents, now, columns));
    }
    for section in sections {
        lines.push(Line::default());
        lines.extend(section);
    }
    lines
}

fn wait(waiting: &Waiting, now: Timestamp, columns: Option<usize>) -> Vec<Line> {
    let retry = |at: Timestamp| if at > now { format!("in {}", units::between(now, at)) } else { "now".into() };
    let fields = [
        ("Since:", Style::Plain, Some(units::ago(waiting.since, now))),
        ("Failures:", Style::Plain, (waiting.failures > 0).then(|| waiting.failures.to_string())),
        ("Last error:", Style::Bad, waiting.last_error.clone()),
        ("Next retry:", Style::Plain, waiting.next_retry.map(retry)),
        ("What to do:", Style::Plain, waiting.advice.clone()),
    ];
    let mut lines = hanging(Style::Bold.of("Waiting for "), Style::Bold, &waiting.what, columns);
    for (name, style, value) in fields {
        lines.extend(
            value.iter().flat_map(|value| hanging(spaces(2).then(plain(name)).left(15), style, value, columns)),
        );
    }
    lines
}

/// In milliseconds, wide enough for any answer.
fn start(span: &Span) -> i128 {
    span.started_at.as_millisecond().into()
}

fn end(span: &Span) -> i128 {
    start(span) + i128::from(span.millis)
}

fn bursts(timeline: &[Span]) -> Vec<Vec<&Span>> {
    let mut bursts = Vec::<Vec<&Span>>::new();
    for span in timeline {
        match bursts.last_mut() {
            Some(burst) if burst.iter().any(|earlier| start(span) < end(earlier) + PAUSE_MILLIS) => burst.push(span),
            _ => bursts.push(vec![span]),
        }
    }
    bursts
}

fn waterfall(spans: &[&Span], now: Timestamp, columns: Option<usize>) -> Vec<Line> {
    let Some(first) = spans.iter().min_by_key(|span| span.started_at) else { return Vec::new() };
    let total = spans.iter().map(|span| end(span) - start(first)).max().unwrap_or_default();
    let longest = spans.iter().map(|span| caption(span).width()).max().unwrap_or_default();
    let room = columns.map_or(usize::MAX, |columns| columns.saturating_sub(FIGURES));
    let cells = room.saturating_sub(longest).clamp(SHORTEST_BAR, LONGEST_BAR);
    let cell = |millis: i128| usize::try_from(millis * cells as i128 / total.max(1)).unwrap_or_default();
    let duration = |millis: i128| units::millis(millis.try_into().unwrap_or(u64::MAX));

    let title = format!(" from {}, {} in all", units::ago(first.started_at, now), duration(total));
    let mut lines = vec![Style::Bold.of("Timeline").then(plain(title))];
    for span in spans {
        let offset = start(span) - start(first);
        let from = cell(offset).min(cells - 1);
        let length = cell(end(span) - start(first)).saturating_sub(from).max(1);
        let (style, block) = match span.outcome {
            SpanOutcome::Done => (Style::Good, "█"),
            SpanOutcome::Failed => (Style::Bad, "▒"),
            SpanOutcome::Running => (Style::Warning, "░"),
        };
        let figures =
            Style::Faint.of(format!("+{}", duration(offset))).right(9).then(plain(units::millis(span.millis)).right(8));
        let bar = spaces(from).then(style.of(block.repeat(length))).left(cells);
        let line = figures.then(spaces(2)).then(bar).then(spaces(2)).then(caption(span));
        lines.push(line);
    }
    lines
}

fn caption(span: &Span) -> Line {
    let note = match (span.outcome, span.tries) {
        (SpanOutcome::Running, _) => Style::Warning.of(" (under way)"),
        (SpanOutcome::Failed, ..2) => Style::Bad.of(" (failed)"),
        (SpanOutcome::Failed, tries) => Style::Bad.of(format!(" (failed, {tries} tries)")),
        (SpanOutcome::Done, ..2) => Line::default(),
        (SpanOutcome::Done, tries) => plain(format!(" ({tries} tries)")),
    };
    plain(&span.step).then(note)
}

fn incidents(incidents: &[Incident], now: Timestamp, columns: Option<usize>) -> Vec<Line> {
    let row = |incident: &Incident| {
        let age = format!("{} ago", units::between(incident.at, now));
        vec![plain(age), plain(incident.count.to_string()), plain(&incident.container)]
    };
    let mut labels = text::table("LAST SEEN|COUNT|CONTAINER", incidents.iter().map(row)).into_iter();
    let mut lines = vec![Style::Bold.of("Incidents")];
    lines.extend(labels.next().map(|titles| spaces(2).then(titles).then(Style::Bold.of("WHAT"))));
    for (label, incident) in labels.zip(incidents) {
        lines.extend(hanging(spaces(2).then(label), Style::Plain, &incident.what, columns));
    }
    lines
}
