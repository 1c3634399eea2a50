use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::*;

fn value(text: &str) -> Value {
    parse(text.as_bytes()).unwrap()
}

fn refusal(text: &str) -> String {
    parse(text.as_bytes()).unwrap_err().to_string()
}

#[test]
fn scalars_follow_yaml_1_1() {
    assert_eq!(
        value("[yes, Off, y, N, 'yes', yEs, ~, '', null]"),
        json!([true, false, true, false, "yes", "yEs", null, "", null])
    );
    assert_eq!(value("[0644, 0o17, 1_0, 0x1F, -0b11, +7, 089, 0]"), json!([420, 15, 10, 31, -3, 7, 89, 0]));
    assert_eq!(value("[1.0, 1e3, .5, -0.25, 18446744073709551615]"), json!([1, 1000, 0.5, -0.25, u64::MAX]));
    let words = json!(["1.2.3", "12:30", "2001-01-01", "1e999", "-inf", "+", ".", "_1", "0x", "1Gi"]);
    assert_eq!(value("[1.2.3, 12:30, 2001-01-01, 1e999, -inf, +, ., _1, 0x, 1Gi]"), words);
    assert_eq!(value("[!!str 1, !!int '2', !!binary aGk=, !mine 3]"), json!(["1", 2, "hi", "3"]));
    assert_eq!(
        value("[0X1f, 0B1, 1__0, 1_, 1_0.5, '1_', !!str 0X1, 1E]"),
        json!([31, 1, 10, 1, 10.5, "1_", "0X1", "1E"])
    );
    assert_eq!(value("80: a\non: b\nk: 1\nk: 2"), json!({"80": "a", "true": "b", "k": 2}));
}

#[test]
fn merges_apply_where_they_stand() {
    let merged = value("a: &a {k: 1, l: 1}\nb: &b {k: 2, m: 2}\nc: {<<: [*a, *b], l: 3}\nd: {k: 4, <<: *a}");
    assert_eq!((&merged["c"], &merged["d"]), (&json!({"k": 1, "l": 3, "m": 2}), &json!({"k": 1, "l": 1})));
}

#[test]
fn every_way_of_saving_reads_the_same() {
    let text = "\u{feff}---\r\né: |\r\n  a\r\n  b\r\n---\r\n# nothing\r\n";
    let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [text.as_bytes(), &little, &big] {
        assert_eq!(parse(bytes), Ok(json!({"é": "a\nb\n"})));
    }
    assert_eq!(value("{\n\t\"a\":\"\\ud83d\\ude00\\/\"}"), json!({"a": "😀/"}));
    assert_eq!(value("{a: b}"), json!({"a": "b"}));
    assert_eq!(value("# nothing"), Value::Null);
}

#[test]
fn only_the_first_document_counts() {
    let document = read(b"---\n---\na: 1\n---\nb: 2").unwrap();
    assert_eq!((document.value, document.second_document), (json!({"a": 1}), Some(5)));
}

#[test]
fn what_json_allows_and_yaml_hardly_does_is_read() {
    let differing = [
        "\t{\"a\":\t1,\r\n\t\"b\"\t:[-5,\t{}]}\t",
        "{\"a\"\n:1}",
        "{\"a\":\n1\n,\"b\"\n: 2}",
        "{\"a\":\"\u{7f} \u{85} \u{9c}\u{fffe}\"}",
        "{\"<<\":{\"a\":1}}",
        "{\"a\":\"\u{2028} \\u007f\"}",
    ]
    .into_iter()
    .filter(|text| parse(text.as_bytes()) != Ok(serde_json::from_str(text).unwrap()));
    assert_eq!(Vec::from_iter(differing), [""; 0]);
}

#[test]
fn loosely_indented_brackets_and_quotes_are_read() {
    assert_eq!(value("a:\n  b: [\n  1,\n2\n]\n  c: \"x\n  y\"\n"), json!({"a": {"b": [1, 2], "c": "x y"}}));
}

#[test]
fn errors_give_the_line_and_never_the_content() {
    assert_eq!(refusal("a: 1\n\0\0"), "line 2: has a control character, so it is not YAML or JSON text");
    assert_eq!(refusal("a: &a [*a]"), "line 1: an alias is inside its own anchor");
    assert_eq!(refusal("a: .inf"), "line 1: a number must be finite");
    assert_eq!(parse(b"a\n\xff").unwrap_err().to_string(), "line 2: is not UTF-8 or UTF-16 text");
    for text in [
        "{\"a\":\n\"hunter2",
        "a: 1\nb: *hunter2",
        "a: 1\nb: !!int hunter2",
        "a: 1\nb: hunter2: c",
        "a: 1\n<<: hunter2",
    ] {
        let message = refusal(text);
        assert!(message.starts_with("line 2: ") && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn limits_hold() {
    let cause = |text: String| parse(text.as_bytes()).unwrap_err().cause;
    assert_eq!(cause(" ".repeat(MAX_BYTES + 1)), Cause::TooLarge);
    assert_eq!(cause("- ".repeat(200) + "a"), Cause::TooDeep);
    assert_eq!(cause("{\"a\":".repeat(100_000)), Cause::TooDeep);
    assert_eq!(cause(format!("{{\"a\":[{}0]}}", "0,".repeat(MAX_VALUES))), Cause::TooMuch);
    let chain = |levels: usize, item: fn(usize) -> String| {
        (1..levels).fold("a0: &a0 x\n".to_owned(), |text, n| format!("{text}a{n}: &a{n} [{}]\n", item(n - 1)))
    };
    assert_eq!(cause(chain(30, |n| format!("*a{n} , ").repeat(9))), Cause::TooMuch);
    assert_eq!(cause(chain(200, |n| format!("*a{n} "))), Cause::TooDeep);
    assert_eq!(cause(format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a , ".repeat(50))), Cause::TooMuch);
}

#[test]
fn outline_finds_lines_spellings_and_repeats() {
    let outline = read("spec: # é\n  list:\n  - a: 0.50\n  - a: 1\n    a: 2\n".as_bytes()).unwrap().outline;
    assert_eq!(["spec.list[0].a", "spec.list[1].b", "other"].map(|path| outline.line(path)), [Some(3), Some(4), None]);
    assert_eq!(outline.spelling("spec.list[0].a"), Some("0.50"));
    assert_eq!(outline.repeated(), ["spec.list[1].a"]);
}

fn any_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        r"[\PC\n\t]{0,12}".prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 32, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((r"\PC{0,6}", inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_value_reads_back_as_json_and_as_yaml(inner in any_value()) {
        let expected = json!({"key": inner});
        prop_assert_eq!(&value(&format!("{expected:#}")), &expected);
        prop_assert_eq!(&value(&format!("---\nkey: {inner}\n")), &expected);
    }

    #[test]
    fn integers_read_back_in_every_base(n in any::<u32>()) {
        prop_assert_eq!(value(&format!("[{n}, 0{n:o}, {n:#x}, {n:#b}]")), json!([n, n, n, n]));
    }

    #[test]
    fn punctuation_gives_a_value_or_one_line_of_error(text in r#"([-?:,\[\]{}#!|>'"%\n\r\t a0é]|&a |\*a |<<: |---\n){0,40}"#) {
        if let Err(error) = parse(text.as_bytes()) {
            prop_assert!(error.line().is_some() && !error.to_string().contains(char::is_control), "{}", error);
        }
    }
}
