//! Builds the agent's parts and joins them up.
//!
//! Only a mistake in the configuration ends the start. Nothing here waits for the runtime, the API server, D-Bus or a
//! plugin: each connects when it can.

use std::{collections::BTreeSet, path::Path, sync::Arc, time::Duration};

use keelet_api_client::{ApiClient, CertificateManager, ObjectManager, ServingSource, serving_certificate};
use keelet_config::Config;
use keelet_core::{Core, Input, NodeState};
use keelet_history::Recorder;
use keelet_host::{
    cgroup::{CgroupDriver, CgroupManager, Cgroups},
    layout::RootDir,
    process, standing,
};
use keelet_logs::Rotator;
use keelet_model::{
    Failure, PodUid,
    access::Reviews,
    event::{Event, EventSink, Subject},
    node::{NodeObject, NodeReport},
    objects::Objects,
};
use keelet_node_status::NodeStatus;
use keelet_plugins::{Plugins, Wiring};
use keelet_probes::Prober;
use keelet_runtime::Runtime;
use keelet_server::{Backends, Listener, Port, Server, ServingCertificate};
use keelet_settings::AgentSettings;
use keelet_stats::{Metrics, Sources, Stats};
use keelet_traces::Tracer;
use keelet_volumes::Volumes;
use tokio::sync::{mpsc, watch};

use crate::{
    adapters::{Disks, Reports, Streams, WatchedCore},
    checkpoints::CheckpointStore,
    control::Control,
    execute::Executor,
    offline::Offline,
    operations::Operations,
    preflight::{self, ROOT},
    report::{Feeds, Reporter},
    shutdown::ShutdownDelay,
    sync_loop::{Clock, CoreHandle, SyncLoop},
    traces::Traces,
};

pub(crate) async fn start(config: Config) -> Result<SyncLoop, Failure> {
    let clock = Clock::start();
    let metrics = Metrics::default();
    let (core, inbox) = CoreHandle::new();
    let settings = Arc::new(AgentSettings::read(config, Path::new(ROOT))?);
    let AgentSettings { config, machine, .. } = &*settings;
    let placer = settings.placer()?;
    let cgroups = Cgroups::new(&settings.cgroups(), CgroupDriver::from_systemd(config.cgroups.systemd))?;
    preflight::prepare_machine(&settings, &cgroups)?;
    // A second agent stops here, before it has touched anything of the first one's.
    let listeners = listen(config)?;
    std::fs::create_dir_all(&config.root_dir)
        .map_err(|error| Failure::failed(error).context(config.root_dir.display()))?;
    let capacity = settings.capacity()?;

    let api_client =
        settings.api_client(metrics.clone()).map(ApiClient::connect).transpose().map_err(Failure::failed)?;
    let events = event_sink(config, api_client.as_ref());
    let dependency_changes = core.channel(|(pod, dependency)| Input::DependencyChanged(pod, dependency));
    let object_manager = Arc::new(api_client.clone().map(|api_client| {
        ObjectManager::new(api_client, dependency_changes.clone()).polling_every(config.pods.sync_frequency)
    }));
    let (object_sender, object) = watch::channel(None);
    let offline = Offline::new(&settings, api_client.as_ref(), object_manager.clone(), &object_sender)?;
    let objects: Arc<dyn Objects> = match &offline {
        Some(offline) => offline.store.clone(),
        None => object_manager.clone(),
    };
    let certificates = api_client.clone().map(|api_client| {
        Arc::new(CertificateManager::new(api_client, object.clone(), dependency_changes, events.clone()))
    });
    let registration = settings.registration();
    let changed = watch::Sender::new(());

    let wiring = Wiring {
        objects: objects.clone(),
        node: object.clone(),
        wake: core.channel(|pod| Input::DependencyChanged(pod, keelet_model::objects::Dependency::Driver)),
        device_updates: core.channel(Input::Devices),
        claim_health: core.channel(Input::ClaimHealth),
        meter: metrics.meter(),
        events: events.clone(),
        assignments: Arc::new(core.clone()),
        local_pods: config
            .gates
            .is_on("PodsAPI")
            .then(|| Arc::new(WatchedCore { core: core.clone(), changed: changed.clone() }) as _),
    };
    let plugins = Plugins::start(settings.plugins(), wiring).await;
    let volumes = Volumes::new(
        settings.volumes(),
        objects.clone(),
        certificates.clone().map(|manager| manager as _),
        Some(plugins.csi.clone()),
        metrics.meter(),
    );
    volumes.prepare_root().await?;
    let runtime_settings = settings.runtime(&cgroups, capacity.allocatable.clone(), metrics.clone());
    let runtime = Runtime::new(runtime_settings, Arc::new(volumes.clone()), events.clone())?;
    let streams = Arc::new(Streams { runtime: runtime.clone(), timeouts_fail: config.features.exec_probe_timeout });
    let disks = Arc::new(Disks { runtime: runtime.clone(), csi: plugins.csi.clone() });

    let store = CheckpointStore::new(&config.root_dir);
    let recovery = store.recover(volumes.pod_uids().await?, placer, plugins.devices.read_ledger().await).await?;
    let reporter = Reporter::new(NodeStatus::new(config, machine, &capacity), settings.addresses(), core.clone()).await;
    let cgroup_manager = CgroupManager::new(settings.cgroups(), cgroups, capacity.cgroup_limits.clone());
    let sources = Sources {
        machine: machine.clone(),
        cgroups: cgroup_manager.clone(),
        pods: Arc::new(core.clone()),
        storage: disks,
        metrics: metrics.clone(),
    };
    let executor = Arc::new(Executor {
        stats: Stats::new(settings.stats(), sources),
        rotator: settings.rotation().map(|rotation| rotator(rotation, runtime.clone(), metrics.clone())),
        prober: Prober::new(streams.clone(), config.version.release),
        objects,
        object_manager,
        certificates,
        offline,
        cgroup_manager,
        core,
        runtime,
        volumes,
        plugins,
        store,
        api_client,
        object,
        controller_attaches: config.cluster.is_some() && config.node.controller_attaches,
        capacity,
        metrics,
    });
    let certificate = certificate(&settings, &executor)?;
    let recorder = Recorder::new(RootDir::new(&config.root_dir).history());
    standing::spawn("the flight recorder", record(recorder.clone(), executor.core.clone()));

    let (states, state) = watch::channel(NodeState::default());
    let (reports, report) = watch::channel(NodeReport::default());
    let Executor { core, api_client, cgroup_manager, object, plugins, volumes, capacity, .. } = &*executor;
    standing::spawn_finite("the recovery of LUNs", recover_luns(volumes.clone(), object.clone()));
    let feeds = Feeds {
        states: state.clone(),
        object: object.clone(),
        csi_in_use: plugins.csi.volumes_in_use(),
        luns_in_use: volumes.luns_in_use(),
    };
    standing::spawn("the node status reporter", reporter.run(feeds, reports));
    let control = Control {
        core: core.clone(),
        settings: settings.clone(),
        cgroup_manager: cgroup_manager.clone(),
        states: state,
        api_client: api_client.clone(),
        certificate,
        plugins: plugins.registrations.clone(),
        recorder: recorder.clone(),
    };
    serve(listeners, control.clone(), &executor, streams)?;
    standing::spawn_finite("the control socket", control.serve());
    if let Some(api_client) = api_client.clone() {
        let events = events.clone();
        standing::spawn("the heartbeat", async move {
            api_client.run_node(registration, report, object_sender, events).await
        });
    }
    if let Some(offline) = executor.offline.clone() {
        standing::spawn("the offline store's clock", offline.note_contacts(core.clone()));
    }
    // These counters show from the start, as the kubelet's do.
    executor.metrics.pinned(Default::default());
    listen_to_sources(&settings, &executor);
    let shutdown = ShutdownDelay::start(config, core, &executor.metrics).await;
    let traces = config.tracing.as_ref().map(|tracing| {
        let (tracer, exporter) = Tracer::new(tracing, &settings.node_name);
        standing::spawn("the exporter of spans", exporter);
        Traces(tracer)
    });
    let core = Core::new(settings.core(capacity.allocatable.clone()), recovery, clock.now());
    process::notify_ready();
    let operations = Operations::default();
    Ok(SyncLoop { core, clock, inbox, executor, operations, events, recorder, states, changed, shutdown, traces })
}

fn listen(config: &Config) -> Result<Vec<Listener>, Failure> {
    let server = &config.server;
    let ports = [(Port::Secure, server.https), (Port::ReadOnly, server.read_only), (Port::Health, server.healthz)];
    ports
        .into_iter()
        .filter_map(|(port, address)| Some(Listener::bind(port, address?).map_err(Failure::failed)))
        .collect()
}

/// Events also go to the log, which on a standalone node is the only place for them.
fn event_sink(config: &Config, api_client: Option<&ApiClient>) -> EventSink {
    let rate = config.cluster.as_ref().and_then(|cluster| cluster.event_rate);
    let (per_second, burst) = rate.map_or((0, 0), |rate| (rate.per_second, rate.burst));
    let sink = api_client.map(|api_client| api_client.events(per_second, burst));
    Arc::new(move |event: Event| {
        let (pod, field_path) = match &event.subject {
            Subject::Node => (None, None),
            Subject::Pod { name, field_path, .. } => (Some(tracing::field::display(name)), field_path.as_deref()),
        };
        tracing::debug!(pod, field_path, reason = event.reason, "{}", event.message);
        if let Some(sink) = &sink {
            sink(event);
        }
    })
}

fn rotator(settings: keelet_logs::RotationSettings, runtime: Runtime, metrics: Metrics) -> Rotator {
    Rotator::new(
        settings,
        Box::new(move |id| {
            let runtime = runtime.clone();
            Box::pin(async move { runtime.reopen_log(&id).await })
        }),
        Box::new(move |bytes| metrics.log_bytes_dropped(bytes)),
    )
}

async fn recover_luns(volumes: Volumes, mut node: watch::Receiver<Option<NodeObject>>) {
    let registered = node.wait_for(|node| node.as_ref().is_some_and(|node| !node.is_stored)).await;
    let Some(in_use) = registered.ok().and_then(|node| Some(node.as_ref()?.volumes_in_use.clone())) else { return };
    let mut backoff = keelet_retry::Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
    while let Err(failure) = volumes.recover_luns(in_use.clone()).await {
        tracing::warn!(%failure, "cannot look for iSCSI and Fibre Channel volumes");
        backoff.wait().await;
    }
}

async fn record(recorder: Recorder, core: CoreHandle) {
    let explain = async |uids: BTreeSet<PodUid>| {
        let answer = core.ask(move |core, now| uids.iter().filter_map(|uid| core.explain_by_uid(uid, now)).collect());
        answer.await.unwrap_or_default()
    };
    recorder.run(&explain).await
}

fn certificate(settings: &AgentSettings, executor: &Executor) -> Result<ServingCertificate, Failure> {
    let config = &settings.config;
    let source = match (config.server.tls.files.clone(), executor.api_client.clone()) {
        (Some((certificate, key)), _) => ServingSource::Files { certificate, key },
        (None, Some(api_client)) if config.server.tls.bootstrap => {
            ServingSource::Requested { api_client, node: executor.object.clone() }
        }
        (None, _) => {
            ServingSource::SelfSigned { cert_dir: config.cert_dir.clone(), host_name: settings.node_name.clone() }
        }
    };
    serving_certificate(source).map_err(Failure::failed)
}

fn serve(
    listeners: Vec<Listener>,
    control: Control,
    executor: &Executor,
    streams: Arc<Streams>,
) -> Result<(), Failure> {
    let (settings, certificate, metrics) =
        (control.settings.server(), control.certificate.clone(), executor.metrics.clone());
    let backends = Backends {
        pods: Arc::new(executor.core.clone()),
        containers: streams,
        agent: Arc::new(Reports { control, stats: executor.stats.clone(), metrics: metrics.clone() }),
        reviews: executor.api_client.clone().map(|api_client| Arc::new(api_client) as Arc<dyn Reviews>),
        observer: Some(Arc::new(move |labels, took| metrics.http_request(labels, took))),
    };
    let server = Server::new(settings, certificate, backends).map_err(Failure::failed)?;
    for listener in listeners {
        standing::spawn("a listener of the node API", server.serve(listener));
    }
    Ok(())
}

fn listen_to_sources(settings: &AgentSettings, executor: &Executor) {
    let (core, config) = (executor.core.clone(), &settings.config);
    let (runtime, cgroup_manager) = (executor.runtime.clone(), executor.cgroup_manager.clone());
    let (runtime_updates, runtime_updated) = mpsc::unbounded_channel();
    core.relay(runtime_updated, move |update| Input::Runtime(cgroup_manager.follow_runtime(update)));
    standing::spawn("the PLEG", async move { runtime.run_pleg(runtime_updates).await });
    if let Some(api_client) = executor.api_client.clone() {
        let update = core.channel(Input::Pods);
        standing::spawn("the pod watch", async move { api_client.watch_pods(update).await });
    }
    for threshold in &config.eviction.thresholds {
        let core = core.clone();
        let alarm = executor.cgroup_manager.clone().watch_threshold(*threshold, move || core.tell(Input::MemoryAlarm));
        standing::spawn_finite("a memory alarm", alarm);
    }
    if config.process.iptables_chains {
        standing::spawn_finite("the keeper of the iptables chains", process::keep_iptables_chains());
    }
    let (updates, mut updated) = mpsc::channel(1);
    if let Some(source) = settings.static_pod_directory() {
        standing::spawn(
            "the watch on staticPodPath",
            keelet_static_pods::watch_dir(settings.static_pods(), source, updates.clone()),
        );
    }
    if let Some(source) = settings.static_pod_url() {
        standing::spawn_finite(
            "the watch on staticPodURL",
            keelet_static_pods::watch_url(settings.static_pods(), source, updates),
        );
    }
    standing::spawn_finite("the relay of static pods", async move {
        while let Some((source, pods)) = updated.recv().await {
            core.tell(Input::Manifests(source, pods));
        }
    });
}
