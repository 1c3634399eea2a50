//! The rows of `fields.txt`. The table stays text, and is read only when a pod uses an unsupported field.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Honoured,
    ControlPlane,
    Windows,
    Warned,
    Refused,
    Unmounted,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    /// The API type that has the fields.
    pub(crate) owner: &'static str,
    pub(crate) class: Class,
    /// The cells after the class.
    cells: &'static str,
}

pub(crate) fn rows() -> impl Iterator<Item = Row> {
    let mut owner = "";
    include_str!("fields.txt").lines().filter_map(move |line| {
        owner = line.strip_prefix("= ").unwrap_or(owner);
        let (class, cells) = line.split_once(" | ")?;
        let class = match class {
            "honoured" => Class::Honoured,
            "control-plane" => Class::ControlPlane,
            "windows" => Class::Windows,
            "warned" => Class::Warned,
            "refused" => Class::Refused,
            "unmounted" => Class::Unmounted,
            _ => return None,
        };
        Some(Row { owner, class, cells })
    })
}

pub(crate) fn find(owner: &str, field: &str) -> Option<Row> {
    rows().find(|row| row.owner == owner && row.fields().any(|each| each == field))
}

impl Row {
    pub(crate) fn fields(self) -> impl Iterator<Item = &'static str> {
        self.cell(0).split(' ')
    }

    pub(crate) fn why(self) -> &'static str {
        self.cell(1)
    }

    /// The values that are unsupported. Empty if all are.
    #[cfg(test)]
    pub(crate) fn values(self) -> &'static str {
        self.cell(2)
    }

    fn cell(self, index: usize) -> &'static str {
        self.cells.split(" | ").nth(index).unwrap_or_default()
    }
}
