//! `keeletctl top`: the state of the view, and its frames.

use std::{cmp::Reverse, collections::BTreeMap, mem};

use clap::ValueEnum;
use keelet_model::control::{PodSummary, Sample, Top};
use keelet_model::{Failure, PodUid};

use crate::{
    text::{Line, Style, plain, spaces},
    units,
};

/// The lines above and below the pods.
const CHROME: usize = 6;
/// What the columns between the pod's name and its wait take.
const FIGURES: usize = 34;
const GAUGE: usize = 24;
/// Enough for the kind of any wait, and its age.
const SHORTEST_WAIT: usize = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Order {
    Waiting,
    Cpu,
    Memory,
    Name,
}

pub(crate) struct Board {
    pub(crate) latest: Top,
    earlier: Option<Top>,
    /// Why `latest` is stale.
    pub(crate) trouble: Option<Failure>,
    pub(crate) order: Order,
    /// How many pods are above the window.
    scrolled: usize,
}

struct Row<'a> {
    pod: &'a PodSummary,
    millicores: Option<u64>,
    memory: Option<u64>,
}

impl Board {
    pub(crate) fn new(latest: Top, order: Order) -> Self {
        Self { latest, earlier: None, trouble: None, order, scrolled: 0 }
    }

    pub(crate) fn update(&mut self, answer: Result<Top, Failure>) {
        self.trouble = answer.map(|top| self.earlier = Some(mem::replace(&mut self.latest, top))).err();
    }

    /// How many pods a terminal of this height shows.
    pub(crate) fn window(height: usize) -> usize {
        height.saturating_sub(CHROME)
    }

    pub(crate) fn scroll(&mut self, by: isize, height: usize) {
        self.scrolled = self.first_shown(height).saturating_add_signed(by);
    }

    /// Every pod, for printing once.
    pub(crate) fn page(&self, columns: Option<usize>) -> Vec<Line> {
        let lines = self.heading().into_iter().chain(self.table(columns));
        lines.map(|line| line.clip(columns.unwrap_or(usize::MAX))).collect()
    }

    /// Exactly fills a terminal.
    pub(crate) fn frame(&self, width: usize, height: usize) -> Vec<Line> {
        let (mut lines, mut table) = (self.heading(), self.table(Some(width)).into_iter());
        lines.extend(table.next());
        lines.extend(table.skip(self.first_shown(height)));
        lines.resize(height.saturating_sub(1), Line::default());
        lines.push(self.footer(height));
        lines.into_iter().map(|line| line.clip(width)).collect()
    }

    fn first_shown(&self, height: usize) -> usize {
        self.scrolled.min(self.latest.pods.len().saturating_sub(Self::window(height)))
    }

    fn millicores(&self, before: Option<Sample>, now: Option<Sample>) -> Option<u64> {
        let micros = self.latest.at.duration_since(self.earlier.as_ref()?.at).as_micros();
        now?.cpu_nanos.checked_sub(before?.cpu_nanos)?.checked_div(micros.try_into().ok()?)
    }

    fn heading(&self) -> Vec<Line> {
        let top = &self.latest;
        let waiting = top.pods.iter().filter(|(pod, _)| !pod.waiting_for.is_empty()).count();
        let health = if top.not_ready.is_some() { Style::Bad.of("NotReady") } else { Style::Good.of("Ready") };
        let pressure =
            if top.pressure.is_empty() { plain("no pressure") } else { Style::Bad.of(top.pressure.join(", ")) };
        let pods = plain(format!("{}, {waiting} waiting", units::count(top.pods.len(), "pod")));
        let title = [health, pressure, pods]
            .into_iter()
            .fold(Style::Bold.of(&top.node), |line, part| line.then(spaces(2)).then(part));
        let cpu = self.millicores(self.earlier.as_ref().and_then(|earlier| earlier.usage), top.usage);
        vec![
            title,
            gauge("CPU", cpu, top.cpu_capacity_millis, cores),
            gauge("Memory", top.usage.map(|usage| usage.working_set_bytes), top.memory_capacity_bytes, units::bytes),
            Style::Bad.of(top.not_ready.as_deref().unwrap_or_default()),
        ]
    }

    fn rows(&self) -> Vec<Row<'_>> {
        let earlier = self.earlier.iter().flat_map(|earlier| &earlier.pods);
        let before: BTreeMap<&PodUid, _> = earlier.filter_map(|(pod, sample)| Some((&pod.uid, (*sample)?))).collect();
        let mut rows = Vec::from_iter(self.latest.pods.iter().map(|(pod, sample)| Row {
            pod,
            millicores: self.millicores(before.get(&pod.uid).copied(), *sample),
            memory: sample.map(|sample| sample.working_set_bytes),
        }));
        rows.sort_by_key(|row| {
            let rank = match self.order {
                Order::Waiting => (row.pod.waiting_for.first().map(|waiting| Reverse(waiting.since)), row.millicores),
                Order::Cpu => (None, row.millicores),
                Order::Memory => (None, row.memory),
                Order::Name => (None, None),
            };
            (Reverse(rank), &row.pod.namespace, &row.pod.name)
        });
        rows
    }

    fn table(&self, columns: Option<usize>) -> Vec<Line> {
        let rows = self.rows();
        let name = |pod: &PodSummary| format!("{}/{}", pod.namespace, pod.name);
        let longest = rows.iter().map(|row| plain(name(row.pod)).width()).max().unwrap_or_default();
        let room = columns.map_or(usize::MAX, |columns| columns.saturating_sub(FIGURES));
        let names = longest.min(room.saturating_sub(SHORTEST_WAIT)).max(8);
        let join = |[name, state, ready, cpu, memory, wait]: [Line; 6]| {
            let figures = state.left(11).then(ready.right(6)).then(cpu.right(7)).then(memory.right(7));
            name.clip(names).left(names + 1).then(figures).then(spaces(2)).then(wait)
        };
        let mut lines = vec![join(["POD", "STATE", "READY", "CPU", "MEMORY", "WAITING"].map(|it| Style::Bold.of(it)))];
        for Row { pod, millicores, memory } in rows {
            let wait = pod.waiting_for.first().map(|waiting| {
                let age = units::between(waiting.since, self.latest.at);
                let full = super::urgency(waiting).of(format!("{age} for {}", waiting.what));
                let fits = full.width() <= room.saturating_sub(names);
                if fits { full } else { super::urgency(waiting).of(format!("{age} {}", waiting.kind)) }
            });
            let (cpu, memory) = (plain(figure(millicores, cores)), plain(figure(memory, units::bytes)));
            let name = plain(abridge(&name(pod), names));
            lines.push(join([
                name,
                super::state(pod),
                plain(super::ready(pod)),
                cpu,
                memory,
                wait.unwrap_or_default(),
            ]));
        }
        lines
    }

    fn footer(&self, height: usize) -> Line {
        if let Some(failure) = &self.trouble {
            return Style::Bad.of(format!("Stale: {failure}"));
        }
        let mut line = Style::Faint.of("q quit   ↑↓ scroll   sort:");
        let choices = [
            (Order::Waiting, "w waiting"),
            (Order::Cpu, "c CPU"),
            (Order::Memory, "m memory"),
            (Order::Name, "n name"),
        ];
        for (order, label) in choices {
            line = line.then(if order == self.order {
                Style::Bold.of(format!("[{label}]"))
            } else {
                Style::Faint.of(format!(" {label} "))
            });
        }
        let (first, all) = (self.first_shown(height), self.latest.pods.len());
        let last = all.min(first + Self::window(height));
        if last - first < all { line.then(plain(format!(" {}-{last}/{all}", first + 1))) } else { line }
    }
}

fn cores(millicores: u64) -> String {
    format!("{millicores}m")
}

fn figure(amount: Option<u64>, show: fn(u64) -> String) -> String {
    amount.map_or_else(|| "-".into(), show)
}

fn gauge(label: &str, used: Option<u64>, capacity: u64, show: fn(u64) -> String) -> Line {
    let percent = used.and_then(|used| used.saturating_mul(100).checked_div(capacity));
    let filled = percent.unwrap_or_default().min(100) as usize * GAUGE / 100;
    let style = match percent {
        Some(90..) => Style::Bad,
        Some(75..) => Style::Warning,
        _ => Style::Good,
    };
    let bar = style.of("█".repeat(filled)).then(Style::Faint.of("░".repeat(GAUGE - filled)));
    let share = plain(figure(percent, |percent| format!("{percent}%"))).right(5);
    plain(label).left(7).then(bar).then(share).then(plain(format!("  {} of {}", figure(used, show), show(capacity))))
}

/// Keeps the end too, since that is where the replicas of a workload differ.
fn abridge(name: &str, width: usize) -> String {
    const TAIL: usize = 6;
    let length = name.chars().count();
    if length <= width {
        return name.into();
    }
    let head = name.chars().take(width.saturating_sub(TAIL + 1));
    head.chain(['…']).chain(name.chars().skip(length.saturating_sub(TAIL))).collect()
}
