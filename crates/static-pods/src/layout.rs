//! Reads `layout.txt`, the shape of a pod. It drives the type check, the defaults and the UID.

use keelet_model::release::{Release, Releases};

const LAYOUT: &str = include_str!("layout.txt");

#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Pointer(&'static str),
    List(&'static str),
    /// The type of the values.
    Map(&'static str),
    Struct(Members),
    Quantity,
    IntOrString,
    Time,
    /// Any JSON.
    Raw,
    Int32,
    Int64,
    Bool,
    Text,
}

#[derive(Clone, Copy)]
pub(crate) struct Members(&'static str);

pub(crate) struct Member {
    /// Empty if it exists only in JSON.
    pub go_name: &'static str,
    /// Empty if its own members are written in its place.
    pub json_name: String,
    pub kind: &'static str,
}

pub(crate) fn shape(kind: &'static str) -> Shape {
    if let Some(target) = kind.strip_prefix('*') {
        return Shape::Pointer(target);
    }
    if let Some(item) = kind.strip_prefix("[]") {
        return Shape::List(item);
    }
    match kind {
        "string" => Shape::Text,
        "bool" => Shape::Bool,
        "int32" => Shape::Int32,
        "int64" => Shape::Int64,
        "map[string]string" => Shape::Map("string"),
        "ResourceList" => Shape::Map("resource.Quantity"),
        "resource.Quantity" => Shape::Quantity,
        "intstr.IntOrString" => Shape::IntOrString,
        "v1.Time" => Shape::Time,
        "v1.FieldsV1" => Shape::Raw,
        _ => LAYOUT
            .lines()
            .find_map(|line| line.strip_prefix(kind)?.strip_prefix(' '))
            .map_or(Shape::Text, |members| Shape::Struct(Members(members))),
    }
}

impl Members {
    /// Those that `release` has.
    pub(crate) fn iter(self, release: Release) -> impl Iterator<Item = Member> {
        self.0.split(' ').filter_map(move |member| {
            let (member, releases) = member.split_once('@').unwrap_or((member, ""));
            if !releases.parse::<Releases>().ok()?.contains(release) {
                return None;
            }
            let (names, kind) = member.split_once(':')?;
            if let Some((go_name, json_name)) = names.split_once('=') {
                return Some(Member { go_name, json_name: json_name.to_owned(), kind });
            }
            let (initial, rest) = names.split_at_checked(1)?;
            Some(Member { go_name: names, json_name: initial.to_ascii_lowercase() + rest, kind })
        })
    }
}
