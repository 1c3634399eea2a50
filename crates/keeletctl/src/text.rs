//! Styled lines, and their layout. Text can enter a [`Line`] only through [`printable`], so no view can let an escape
//! sequence through.

use std::iter;

use keelet_model::text::printable;

/// Between the columns of a table, as in kubectl's.
const GUTTER: usize = 3;
/// However narrow the terminal, text is wrapped no tighter.
const NARROWEST: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Style {
    Plain,
    Bold,
    Faint,
    Good,
    Warning,
    Bad,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Line(Vec<(Style, String)>);

impl Style {
    fn code(self) -> Option<u8> {
        match self {
            Self::Plain => None,
            Self::Bold => Some(1),
            Self::Faint => Some(2),
            Self::Bad => Some(31),
            Self::Good => Some(32),
            Self::Warning => Some(33),
        }
    }

    pub(crate) fn of(self, text: impl AsRef<str>) -> Line {
        Line(vec![(self, printable(text.as_ref()).into_owned())])
    }
}

pub(crate) fn plain(text: impl AsRef<str>) -> Line {
    Style::Plain.of(text)
}

pub(crate) fn spaces(count: usize) -> Line {
    plain(" ".repeat(count))
}

impl Line {
    pub(crate) fn then(mut self, next: Self) -> Self {
        self.0.extend(next.0);
        self
    }

    pub(crate) fn width(&self) -> usize {
        self.0.iter().map(|(_, text)| text.chars().count()).sum()
    }

    pub(crate) fn left(self, width: usize) -> Self {
        let room = width.saturating_sub(self.width());
        self.then(spaces(room))
    }

    pub(crate) fn right(self, width: usize) -> Self {
        spaces(width.saturating_sub(self.width())).then(self)
    }

    /// Ends in `…` if anything was cut.
    pub(crate) fn clip(mut self, width: usize) -> Self {
        if self.width() <= width {
            return self;
        }
        let mut room = width.saturating_sub(1);
        for (_, text) in &mut self.0 {
            *text = text.chars().take(room).collect();
            room -= text.chars().count();
        }
        self.then(plain(if width == 0 { "" } else { "…" }))
    }

    pub(crate) fn render(&self, colour: bool) -> String {
        let paint = |(style, text): &(Style, String)| match style.code() {
            Some(code) if colour && !text.is_empty() => format!("\x1b[{code}m{text}\x1b[0m"),
            _ => text.clone(),
        };
        self.0.iter().map(paint).collect::<String>().trim_end().to_owned()
    }
}

pub(crate) fn render(lines: &[Line], colour: bool) -> String {
    lines.iter().map(|line| line.render(colour) + "\n").collect()
}

/// `titles` are separated by `|`. Cells beyond the last title are left out.
pub(crate) fn table(titles: &str, rows: impl IntoIterator<Item = Vec<Line>>) -> Vec<Line> {
    let heading: Vec<_> = titles.split('|').map(|title| Style::Bold.of(title)).collect();
    let mut widths = vec![0; heading.len()];
    let rows: Vec<_> = iter::once(heading).chain(rows).collect();
    for row in &rows {
        for (width, cell) in iter::zip(&mut widths, row) {
            *width = cell.width().max(*width);
        }
    }
    let join = |row| {
        iter::zip(row, &widths)
            .fold(Line::default(), |line, (cell, width): (Line, _)| line.then(cell.left(width + GUTTER)))
    };
    rows.into_iter().map(join).collect()
}

/// `text` after `label`, with its further lines indented as far. A word, such as a path, is never broken.
pub(crate) fn hanging(label: Line, style: Style, text: &str, columns: Option<usize>) -> Vec<Line> {
    let indent = label.width();
    let room = columns.map_or(usize::MAX, |columns| columns.saturating_sub(indent).max(NARROWEST));
    let mut rows = Vec::<String>::new();
    for word in printable(text).split(' ') {
        match rows.last_mut() {
            Some(row) if row.chars().count() + word.chars().count() < room => row.extend([" ", word]),
            _ => rows.push(word.into()),
        }
    }
    let labels = iter::once(label).chain(iter::repeat(spaces(indent)));
    labels.zip(rows).map(|(label, row)| label.then(style.of(row))).collect()
}
