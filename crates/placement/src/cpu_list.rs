//! Sets of CPU or NUMA node numbers in the kernel's list format, such as `0-3,8`.

use std::{collections::BTreeSet, fmt::Write};

pub type CpuSet = BTreeSet<u32>;

/// `None` if the text is not a list, or has a number above 65535, which no kernel has.
pub fn parse(text: &str) -> Option<CpuSet> {
    let mut set = CpuSet::new();
    for span in text.trim().split_terminator(',') {
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        let (first, last) = (first.parse::<u16>().ok()?, last.parse::<u16>().ok()?);
        if first > last {
            return None;
        }
        set.extend((first..=last).map(u32::from));
    }
    Some(set)
}

pub fn format(set: &CpuSet) -> String {
    let (mut text, mut numbers) = (String::new(), set.iter().copied().peekable());
    while let Some(first) = numbers.next() {
        let mut last = first;
        while let Some(next) = numbers.next_if(|next| next - 1 == last) {
            last = next;
        }
        let comma = if text.is_empty() { "" } else { "," };
        let _ = if first == last { write!(text, "{comma}{first}") } else { write!(text, "{comma}{first}-{last}") };
    }
    text
}
