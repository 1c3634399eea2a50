//! The table is sound, and the reference page says what it says.

use std::{collections::BTreeSet, env, fmt::Write};

use super::*;
use crate::{
    build, files, gates,
    kind::Kind,
    table::{self, Support},
    values::Values,
};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/configuration.md");
const MARK: &str = "<!-- The rest is generated: UPDATE_DOCS=1 cargo test -p keelet-config -->\n";

#[test]
fn every_row_is_well_formed_and_unique() {
    let values = Values::defaults().unwrap();
    assert_eq!(values.slots.len(), table::rows(table::TEXT).count());
    let mut names = BTreeSet::new();
    for slot in &values.slots {
        let setting = slot.setting;
        assert_eq!(setting.kind.check(&slot.default, setting.limits), Ok(()), "{setting:?}");
        assert!(names.insert(setting.key().to_owned()), "{setting:?}");
        assert!(setting.flag.is_empty() || names.insert(format!("--{}", setting.flag)), "{setting:?}");
    }
}

#[test]
fn every_honoured_setting_is_used() {
    let (directory, mut values) = (Directory::new(), Values::defaults().unwrap());
    files::apply(&mut values, Some(&directory.write("c", json!({})).0.path().join("c")), None).unwrap();
    values.slot_mut("kubeconfig").unwrap().value = "/k".into();
    build::config(&values).unwrap();
    let unused = values.slots.iter().filter(|slot| slot.setting.support == Support::Honoured && !slot.was_read.get());
    assert_eq!(unused.map(|slot| slot.setting.key()).collect::<Vec<_>>(), ["config", "config-dir"]);
}

#[test]
fn the_page_is_current() {
    let page = fs::read_to_string(PAGE).unwrap();
    let current = format!("{}{MARK}{}", page.split_once(MARK).unwrap().0, tables());
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE, &current).unwrap();
    }
    assert!(fs::read_to_string(PAGE).unwrap() == current, "run: UPDATE_DOCS=1 cargo test -p keelet-config");
}

fn tables() -> String {
    let code = |prefix: &str, text: &str| if text.is_empty() { String::new() } else { format!("`{prefix}{text}`") };
    let (mut text, mut section) = (String::new(), "");
    for setting in table::settings() {
        if section != setting.section {
            section = setting.section;
            writeln!(text, "\n## {section}\n\n| Field | Flag | Default | Meaning |\n| --- | --- | --- | --- |")
                .unwrap();
        }
        let mut about = setting.about.replace('*', r"\*");
        match setting.support {
            Support::Honoured if setting.kind == Kind::Choice => {
                write!(about, " Takes `{}`.", setting.limits.replace(' ', "`, `")).unwrap();
            }
            Support::Honoured => {}
            other => about = format!("**{other:?}.** {about}"),
        }
        let (field, flag) = (code("", setting.field), code("--", setting.flag));
        writeln!(text, "| {field} | {flag} | {} | {about} |", code("", &setting.default.replace(',', "`, `"))).unwrap();
    }
    text += "\n## Feature gates\n\nAny other gate of 1.34 is accepted, and ignored with a warning if it is not at its default.\n";
    text += "\n| Gate | Default | When on |\n| --- | --- | --- |\n";
    for (list, label) in [(gates::HONOURED.as_slice(), ""), (&gates::REFUSED, "**Refused.** ")] {
        for (name, about) in list {
            writeln!(text, "| `{name}` | `{}` | {label}{about} |", gates::find(name).unwrap().0).unwrap();
        }
    }
    text
}
