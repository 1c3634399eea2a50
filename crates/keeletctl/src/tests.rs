//! The views, as snapshots, and the client against a mock agent.

use std::path::Path;

use clap::{CommandFactory, Parser};
use insta::assert_snapshot;
use keelet_model::control::*;
use keelet_model::{Failure, PodUid, Source, Timestamp};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixListener,
};

use crate::{
    agent::Agent,
    cli::{self, Cli, Command},
    lookup::{self, Meant},
    output,
    text::{Line, render},
    units,
    view::{
        explain, node, pods,
        top::{Board, Order},
    },
};

/// Milliseconds from the moment at which the views are drawn.
fn at(millis: i64) -> Timestamp {
    Timestamp::from_millisecond(1_767_607_200_000 + millis).unwrap()
}

fn pod(namespace: &str, name: &str, state: &str, waiting_for: Vec<Waiting>) -> PodSummary {
    PodSummary {
        namespace: namespace.into(),
        name: name.into(),
        uid: PodUid::new(&format!("{:08x}", keelet_model::hash::fnv1a(name.as_bytes()))).unwrap(),
        source: Source::Api,
        state: state.into(),
        ready_containers: waiting_for.is_empty().into(),
        containers: 1,
        restarts: 0,
        since: at(-3_600_000),
        waiting_for,
    }
}

fn waiting(kind: &str, what: &str, error: Option<&str>) -> Waiting {
    Waiting {
        kind: kind.into(),
        what: what.into(),
        since: at(-125_000),
        failures: error.map_or(0, |_| 7),
        last_error: error.map(Into::into),
        next_retry: error.map(|_| at(4000)),
        advice: error
            .map(|_| "Read the runtime's log. The network plugin is the usual cause, so read its log too.".into()),
    }
}

fn span(step: &str, start: i64, millis: u64, outcome: SpanOutcome, tries: u32) -> Span {
    Span { step: step.into(), started_at: at(start), millis, outcome, tries }
}

fn some_pods() -> Vec<PodSummary> {
    let missing = waiting("Volume", "keelet to set up volume settings", Some("configmap \"settings\" not found"));
    let probe = waiting("Probe", "the readiness probe of container web to pass", None);
    vec![
        pod("kube-system", "kube-controller-manager-node1", "Running", vec![]),
        pod("shop", "db-0", "Running", vec![]),
        pod("shop", "web-5d78c9869d-x2x7q", "Starting", vec![missing, probe]),
    ]
}

fn board(pods: &[PodSummary]) -> Board {
    let top = |second: u64| {
        let sample =
            |rank: u64| Sample { cpu_nanos: second * rank * 40_000_000, working_set_bytes: (300 << 20) / rank };
        Top {
            node: "node1".into(),
            at: at(second.cast_signed() * 1000 - 1000),
            not_ready: None,
            pressure: vec!["DiskPressure".into()],
            cpu_capacity_millis: 2000,
            memory_capacity_bytes: 4 << 30,
            usage: Some(Sample { cpu_nanos: second * 500_000_000, working_set_bytes: 3 << 30 }),
            pods: pods
                .iter()
                .zip(1..)
                .map(|(pod, rank)| (pod.clone(), (pod.state == "Running").then(|| sample(rank))))
                .collect(),
        }
    };
    let mut board = Board::new(top(0), Order::Waiting);
    board.update(Ok(top(1)));
    board
}

#[test]
fn pods_are_listed_with_their_first_wait() {
    assert_snapshot!("pods", render(&pods::table(&some_pods(), false, at(0)), false));
    assert_snapshot!("pods_wide", render(&pods::table(&some_pods(), true, at(0)), false));
}

#[test]
fn a_start_and_a_stop_each_get_a_waterfall() {
    let error = "failed to destroy network for sandbox \"3f1c\": plugin type=\"calico\" failed (delete): connection is unauthorized";
    let explanation = Explanation {
        pod: pod(
            "shop",
            "web-0",
            "Terminating",
            vec![waiting("Sandbox", "the runtime to stop the sandbox", Some(error))],
        ),
        verdict: Some("Evicted: The node was low on resource: memory.".into()),
        timeline: vec![
            span("set up volume settings", -3_600_000, 4, SpanOutcome::Done, 1),
            span("run the sandbox", -3_599_996, 310, SpanOutcome::Done, 1),
            span("pull image shop/web:7", -3_599_686, 1400, SpanOutcome::Done, 2),
            span("start container web", -3_598_286, 95, SpanOutcome::Done, 1),
            span("stop container web", -155_000, 30_000, SpanOutcome::Done, 1),
            span("stop the sandbox", -125_000, 123_000, SpanOutcome::Failed, 7),
            span("tear down the volumes", -2000, 2000, SpanOutcome::Running, 1),
        ],
        incidents: vec![Incident {
            at: at(-400_000),
            container: "web".into(),
            what: "was OOM-killed".into(),
            count: 2,
        }],
    };
    let page = explain::page(&explanation, at(0), Some(80));
    assert!(page.iter().all(|line| line.render(false).chars().count() <= 80));
    assert_snapshot!("explain", render(&page, false));
    assert!(render(&explain::page(&explanation, at(0), None), false).contains(error));
}

#[test]
fn top_fills_a_terminal_of_any_size_and_scrolls_within_its_pods() {
    assert_snapshot!("top", render(&board(&some_pods()).frame(80, 24), false));
    let many: Vec<_> = (0..110).map(|index| pod("shop", &format!("web-{index:03}"), "Running", vec![])).collect();
    let mut board = board(&many);
    board.order = Order::Name;
    board.scroll(isize::MAX, 24);
    board.scroll(-1, 24);
    let frame = render(&board.frame(80, 24), false);
    assert!(frame.contains("web-108") && !frame.contains("web-109") && frame.ends_with(" 92-109/110\n"), "{frame}");
    for (width, height) in [(1, 1), (20, 5), (45, 7), (80, 24), (300, 200)] {
        let frame = board.frame(width, height);
        assert!(frame.len() == height && frame.iter().all(|line| line.width() <= width), "{width}x{height}");
    }
    board.update(Err(Failure::unavailable("keelet is not running")));
    let frame = render(&board.frame(80, 24), false);
    assert!(frame.contains("web-108") && frame.ends_with("Stale: keelet is not running\n"), "{frame}");
}

#[test]
fn no_text_or_number_from_the_agent_can_upset_a_terminal() {
    let evil = "a\x1b[2J\r\n\x07\u{9b}\x7f\u{202e}b";
    let wait = Waiting { advice: Some(evil.into()), since: Timestamp::MAX, ..waiting(evil, evil, Some(evil)) };
    let summary = PodSummary { since: Timestamp::MIN, ..pod(evil, evil, evil, vec![wait]) };
    let explanation = Explanation {
        pod: summary.clone(),
        verdict: Some(evil.into()),
        timeline: vec![span(evil, 0, u64::MAX, SpanOutcome::Failed, u32::MAX), span(evil, -5, 0, SpanOutcome::Done, 0)],
        incidents: vec![Incident { at: at(0), container: evil.into(), what: evil.into(), count: 1 }],
    };
    let mut board = board(std::slice::from_ref(&summary));
    board.latest.node = evil.into();
    board.latest.not_ready = Some(evil.into());
    board.latest.cpu_capacity_millis = 0;
    let lines: [Vec<Line>; 4] = [
        pods::table(&[summary], true, at(0)),
        explain::page(&explanation, at(0), Some(1)),
        pods::retried(&cli::pod_name(evil, None).unwrap(), &[evil.into()]),
        board.frame(80, 24),
    ];
    let json = output::json(&explanation).unwrap();
    assert_eq!(serde_json::from_slice::<Explanation>(json.as_bytes()).unwrap(), explanation);
    let shown = render(&lines.concat(), false) + &json;
    assert!(!shown.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'), "{shown:?}");
}

#[test]
fn ages_read_as_in_kubectl() {
    let ages =
        [-5, 119, 120, 125, 600, 10_860, 30_000, 180_000, 864_000].map(|age| units::between(at(0), at(age * 1000)));
    assert_eq!(ages, ["0s", "119s", "2m", "2m5s", "10m", "3h1m", "8h", "2d2h", "10d"]);
}

#[test]
fn a_pod_is_named_with_a_slash_or_with_a_namespace_flag() {
    let name = |text, namespace| cli::pod_name(text, namespace).map(|name| name.to_string()).ok();
    assert_eq!([name("a/p", None), name("p", Some("a")), name("a/p", Some("a"))].map(Option::unwrap), ["a/p"; 3]);
    assert_eq!(name("p", None).unwrap(), "default/p");
    assert_eq!([name("a/p", Some("b")), name("a/", None), name("a/b/c", None)], [None, None, None]);
}

#[test]
fn a_bare_word_is_a_name_in_any_namespace_or_a_uid() {
    let explained = |namespace, name| Explanation {
        pod: pod(namespace, name, "Running", vec![]),
        verdict: None,
        timeline: vec![],
        incidents: vec![],
    };
    let choose = |found: &[Explanation], text: &str, namespace: Option<&str>| {
        lookup::choose(found.to_vec(), cli::pod_name(text, namespace).unwrap(), namespace).map_err(|why| why.message)
    };
    let named = |text| Ok(Meant::Named(cli::pod_name(text, None).unwrap()));
    let found = [explained("a", "p"), explained("a", "p"), explained("b", "p"), explained("default", "p")];
    assert_eq!(choose(&found[..2], "p", None), named("a/p"));
    assert_eq!(choose(&found, "p", None), named("default/p"));
    assert_eq!(choose(&found, "p", Some("b")), named("b/p"));
    assert!(choose(&found[..3], "p", None).unwrap_err().contains("(a, b)"));
    assert!(choose(&[], "p", None).unwrap_err().contains("no pod"));
    let uid = found[0].pod.uid.as_str();
    assert_eq!(choose(&found[..1], uid, None), Ok(Meant::ByUid(Box::new(found[0].clone()))));
    assert_eq!(choose(&found[..1], uid, Some("b")), named(&format!("b/{uid}")));
}

#[test]
fn a_node_says_what_holds_it_back() {
    let condition =
        |kind: &str, status, message: &str| ConditionState { kind: kind.into(), status, message: message.into() };
    let certificate = |usage: &str, expires_at| CertificateState { usage: usage.into(), expires_at, renewed: true };
    let plugin = |name: &str, problem: Option<&str>| PluginState {
        socket: "/var/lib/kubelet/plugins_registry/a.sock".into(),
        kind: "CSIPlugin".into(),
        name: name.into(),
        problem: problem.map(Into::into),
    };
    let well = NodeExplanation {
        condition_changes: Vec::new(),
        name: "node1".into(),
        version: "v1.34.3".into(),
        at: at(0),
        conditions: vec![condition("DiskPressure", false, ""), condition("Ready", true, "")],
        runtime: Some("containerd 2.1.4".into()),
        runtime_problem: None,
        api_server: Some(ApiServerState::default()),
        unread_sources: vec![],
        certificates: vec![certificate("client", Some(at(864_000_000)))],
        plugins: vec![plugin("disk.example.com", None)],
        devices: vec![],
        pods: some_pods(),
    };
    assert!(render(&node::page(&well, None), false).ends_with("\nNothing holds the node back.\n"));
    let unwell = NodeExplanation {
        conditions: vec![
            condition("DiskPressure", true, "kubelet has disk pressure"),
            condition("Ready", false, "no CNI"),
        ],
        runtime_problem: Some("connection refused".into()),
        api_server: Some(ApiServerState { problem: None, taints: vec!["gpu=true:NoSchedule".into()] }),
        unread_sources: vec![Source::File],
        certificates: vec![certificate("client", Some(at(-3_600_000))), certificate("serving", None)],
        plugins: vec![plugin("disk.example.com", None), plugin("", Some("connection refused"))],
        devices: vec![DeviceCount { resource: "example.com/gpu".into(), healthy: 3, total: 4 }],
        ..well
    };
    assert_snapshot!("node", render(&node::page(&unwell, Some(80)), false));
}

#[test]
fn flags_after_the_dashes_are_the_kubelets() {
    Cli::command().debug_assert();
    let cli = Cli::parse_from(["keeletctl", "doctor", "-o", "json", "--", "--v=2", "-n"]);
    assert!(matches!(cli.command, Command::Doctor { flags, .. } if flags == ["--v=2", "-n"]));
}

async fn answer_once(listener: &UnixListener, reply: &[u8]) -> String {
    let (mut stream, mut request) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
    stream.read_line(&mut request).await.unwrap();
    stream.write_all(reply).await.unwrap();
    request
}

#[tokio::test]
async fn the_client_filters_answers_and_names_what_went_wrong() {
    let directory = tempfile::tempdir().unwrap();
    let socket: &Path = &directory.path().join("control.sock");
    let agent = Agent::new(socket.into());
    assert!(agent.pods(None).await.unwrap_err().message.starts_with("keelet is not running"));

    let listener = UnixListener::bind(socket).unwrap();
    let reply = serde_json::to_vec(&Reply::Pods(some_pods())).unwrap();
    let (pods, request) = tokio::join!(agent.pods(Some("shop")), answer_once(&listener, &reply));
    assert_eq!((&pods.unwrap()[..], &*request), (&some_pods()[1..], "\"pods\"\n"));

    let troubles =
        [("{\"error\":\"no such pod\"}\n", "no such pod"), ("{\"po", "without an answer"), ("7\n", "version")];
    for (reply, expected) in troubles {
        let (pods, _) = tokio::join!(agent.pods(None), answer_once(&listener, reply.as_bytes()));
        assert!(pods.unwrap_err().message.contains(expected), "{reply}");
    }
}
