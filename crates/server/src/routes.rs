//! The one table that says what is served, where, and with which permission.

use std::{collections::BTreeSet, ops::RangeInclusive};

use http::{Method, StatusCode};
use keelet_model::control::NODE_EXPLANATION_PATH;

use crate::{Port, Report, ServerSettings, reply::Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    Health,
    HealthMetrics,
    Pods,
    RunningPods,
    Summary,
    Report(Report),
    SystemLogs,
    ContainerLogs,
    Exec,
    Attach,
    PortForward,
    Run,
    Checkpoint,
    Verbosity,
    Profiling,
    Statusz,
    Flagz,
}

pub(crate) struct Route {
    pub path: &'static str,
    /// How many segments follow `path`.
    pub arguments: RangeInclusive<usize>,
    pub methods: &'static [&'static str],
    /// The subresources of `nodes` that open it. All but the last are fine-grained ones.
    pub subresources: &'static [&'static str],
    pub exposure: Exposure,
    pub endpoint: Endpoint,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exposure {
    /// On the read-only port too.
    Public,
    /// On the secure port, with `enableDebuggingHandlers`. Otherwise it answers 405.
    Debugging,
    /// The same, but otherwise it answers 404.
    Hidden,
}

const GET: &[&str] = &["GET"];
const READ: &[&str] = &["GET", "HEAD"];
const POST: &[&str] = &["POST"];
const UPGRADE: &[&str] = &["GET", "POST"];
const PROXY: &[&str] = &["proxy"];

#[rustfmt::skip]
pub(crate) static ROUTES: [Route; 22] = {
    use Endpoint as E;
    use Exposure::{Debugging, Hidden, Public};
    [
        route("healthz",          0..=1,   READ,     &["healthz", "proxy"], Public,    E::Health),
        route("pods",             0..=0,   GET,      &["pods", "proxy"],    Public,    E::Pods),
        route("stats/summary",    0..=0,   GET,      &["stats"],            Public,    E::Summary),
        route("metrics",          0..=0,   READ,     &["metrics"],          Public,    E::Report(Report::AgentMetrics)),
        route("metrics/resource", 0..=0,   READ,     &["metrics"],          Public,    E::Report(Report::ResourceMetrics)),
        route("metrics/cadvisor", 0..=0,   READ,     &["metrics"],          Public,    E::Report(Report::CadvisorMetrics)),
        route("metrics/probes",   0..=0,   READ,     &["metrics"],          Public,    E::Report(Report::ProbeMetrics)),
        route("metrics/slis",     0..=0,   READ,     &["metrics"],          Public,    E::HealthMetrics),
        route("runningpods",      0..=0,   GET,      &["pods", "proxy"],    Debugging, E::RunningPods),
        route("logs",             0..=255, GET,      &["log"],              Debugging, E::SystemLogs),
        route("containerLogs",    3..=3,   GET,      PROXY,                 Debugging, E::ContainerLogs),
        route("exec",             3..=4,   UPGRADE,  PROXY,                 Debugging, E::Exec),
        route("attach",           3..=4,   UPGRADE,  PROXY,                 Debugging, E::Attach),
        route("portForward",      2..=3,   UPGRADE,  PROXY,                 Debugging, E::PortForward),
        route("run",              3..=4,   POST,     PROXY,                 Debugging, E::Run),
        route("debug/pprof",      0..=1,   GET,      PROXY,                 Debugging, E::Profiling),
        route("debug/flags/v",    0..=0,   &["PUT"], PROXY,                 Hidden,    E::Verbosity),
        route("configz",          0..=0,   READ,     &["configz", "proxy"], Hidden,    E::Report(Report::Config)),
        route("checkpoint",       3..=3,   POST,     &["checkpoint"],       Hidden,    E::Checkpoint),
        route("statusz",          0..=0,   READ,     &["statusz"],          Hidden,    E::Statusz),
        route("flagz",            0..=0,   READ,     &["configz"],          Hidden,    E::Flagz),
        route(NODE_EXPLANATION_PATH, 0..=0, GET,     &["statusz", "proxy"], Hidden,    E::Report(Report::Node)),
    ]
};

const fn route(
    path: &'static str,
    arguments: RangeInclusive<usize>,
    methods: &'static [&'static str],
    subresources: &'static [&'static str],
    exposure: Exposure,
    endpoint: Endpoint,
) -> Route {
    Route { path, arguments, methods, subresources, exposure, endpoint }
}

/// The first segment of each path that is served, in order, as `/statusz` lists them.
pub(crate) fn top_level_paths(settings: &ServerSettings) -> Vec<String> {
    let served = ROUTES.iter().filter(|route| route.endpoint.exists(settings));
    let segments: BTreeSet<_> = served.filter_map(|route| route.path.split('/').next()).collect();
    segments.into_iter().map(|segment| format!("/{segment}")).collect()
}

/// Where a request's path leads. Authorization and dispatch both go by this, so they cannot disagree.
pub(crate) struct Destination {
    route: Option<&'static Route>,
    /// The decoded segments after the route's path. `None` if they do not fit it.
    arguments: Option<Vec<String>>,
}

impl Destination {
    pub(crate) fn of(raw_path: &str) -> Self {
        let path = percent_encoding::percent_decode_str(raw_path).decode_utf8_lossy();
        let path = path.strip_prefix('/').unwrap_or_default();
        let path = path.strip_suffix('/').unwrap_or(path);
        let below =
            |route: &Route| path.strip_prefix(route.path).filter(|rest| rest.is_empty() || rest.starts_with('/'));
        let found = ROUTES.iter().filter_map(|route| Some((route, below(route)?))).min_by_key(|(_, rest)| rest.len());
        let Some((route, rest)) = found else {
            let relative = ROUTES.iter().find(|route| route.path.split('/').next() == path.split('/').next());
            return Self { route: relative, arguments: None };
        };
        let arguments: Vec<_> = rest.split('/').skip(1).map(str::to_owned).collect();
        let plain = arguments.iter().all(|each| !matches!(each.as_str(), "" | "." | "..") && !each.contains('\0'));
        Self {
            route: Some(route),
            arguments: (plain && route.arguments.contains(&arguments.len())).then_some(arguments),
        }
    }

    pub(crate) fn subresources(&self, fine_grained: bool) -> &'static [&'static str] {
        let all = self.route.map_or(PROXY, |route| route.subresources);
        if fine_grained { all } else { all.last().map_or(PROXY, std::slice::from_ref) }
    }

    /// The `path` label of the request metrics.
    pub(crate) fn label(&self) -> &'static str {
        match self.route {
            Some(route) if route.path.starts_with("metrics") => route.path,
            Some(route) => route.path.split('/').next().unwrap_or(route.path),
            None => "other",
        }
    }

    pub(crate) fn resolve(
        self,
        method: &Method,
        port: Port,
        settings: &ServerSettings,
    ) -> Result<(Endpoint, Vec<String>), Refusal> {
        let route = self.route.filter(|route| port != Port::Health || route.endpoint == Endpoint::Health);
        let route = route.filter(|route| route.endpoint.exists(settings)).ok_or_else(Refusal::no_such_page)?;
        let debugging = port == Port::Secure && settings.enable_debugging_handlers;
        match route.exposure {
            Exposure::Debugging if !debugging => return Err(Refusal::disabled("Debug endpoints are")),
            Exposure::Hidden if !debugging => return Err(Refusal::no_such_page()),
            _ => {}
        }
        let arguments = self.arguments.ok_or_else(Refusal::no_such_page)?;
        if !route.methods.contains(&method.as_str()) {
            return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "405: Method Not Allowed"));
        }
        Ok((route.endpoint, arguments))
    }
}

impl Endpoint {
    /// Whether its feature gate, if it has one, is on.
    fn exists(self, settings: &ServerSettings) -> bool {
        match self {
            Self::Checkpoint => settings.checkpoint_dir.is_some(),
            Self::Statusz => settings.statusz,
            Self::Flagz => settings.flagz.is_some(),
            _ => true,
        }
    }

    /// For an endpoint that may last as long as its caller likes, the pod that it is about, or else its own path.
    pub(crate) fn stream_owner(self, arguments: &[String]) -> Option<String> {
        match (self, arguments) {
            (Self::SystemLogs, _) => Some("/logs".into()),
            (Self::ContainerLogs | Self::Exec | Self::Attach | Self::PortForward | Self::Run, [namespace, pod, ..]) => {
                Some(format!("{namespace}/{pod}"))
            }
            _ => None,
        }
    }
}
