//! The table is sound, and the reference page says what it says.

use std::{collections::BTreeSet, env, fmt::Write};

use keelet_model::release::{Release, Releases};

use super::*;
use crate::{
    build, files,
    gates::{self, Gate, GateSupport},
    kind::Kind,
    table::{self, Support},
    values::Values,
};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/configuration.md");
const MARK: &str = "<!-- The rest is generated: UPDATE_DOCS=1 cargo test -p keelet-config -->\n";

#[test]
fn every_row_is_well_formed_and_unique() {
    for release in Release::supported() {
        check_rows(&Values::defaults(release).unwrap());
    }
}

fn check_rows(values: &Values) {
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
    let (directory, mut values) = (Directory::new(), Values::defaults(Release::default()).unwrap());
    files::apply(&mut values, Some(&directory.write("c", json!({})).0.path().join("c")), None).unwrap();
    values.slot_mut("kubeconfig").unwrap().value = "/k".into();
    build::config(KubeletVersion::DEFAULT, &values).unwrap();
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
    for (index, setting) in table::settings(Release::OLDEST).enumerate() {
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
        let Releases { first, last } = setting.releases;
        about.extend(first.map(|first| format!(" From {first}.")));
        about.extend(last.map(|last| format!(" Up to {last}.")));
        let (mut defaults, mut latest) = (code("", &setting.default.replace(',', "`, `")), setting.default);
        for release in Release::supported() {
            let default = table::settings(release).nth(index).unwrap().default;
            if default != latest {
                let shown = if default.is_empty() { "none".into() } else { code("", default) };
                write!(defaults, " (from {release}: {shown})").unwrap();
                latest = default;
            }
        }
        let (field, flag) = (code("", setting.field), code("--", setting.flag));
        writeln!(text, "| {field} | {flag} | {} | {about} |", defaults.trim_start()).unwrap();
    }
    text += "\n## Feature gates\n\nAny other gate of these releases is accepted, and ignored with a warning if it is not at its default.\n";
    text += "\n| Gate | On by default | keelet | When on |\n| --- | --- | --- | --- |\n";
    for row in gates::supports() {
        let gate = Gate::find(row.name).unwrap();
        let since = match Release::supported().find(|release| gate.is_on_by_default(*release)) {
            Some(Release::OLDEST) => "yes".into(),
            Some(release) => format!("from {release}"),
            None => "no".into(),
        };
        let support = match row.support {
            GateSupport::Honoured => "follows it",
            GateSupport::Always => "always on",
        };
        writeln!(text, "| `{}` | {since} | {support} | {} |", row.name, row.about).unwrap();
    }
    text
}
