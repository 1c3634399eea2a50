//! Finds the cgroups, network and logs of the pods that are running.

use std::path::PathBuf;

use keelet_host::{cgroup::Cgroup, layout, machine};
use keelet_model::{
    Pod, Timestamp,
    observation::{ContainerInstance, InstanceState, Sandbox},
    resources::QosClass,
    view::PodView,
};

use crate::Node;

pub(crate) struct LivePod<'a> {
    pub(crate) view: &'a PodView,
    pub(crate) sandbox: &'a Sandbox,
    /// `None` without `cgroupsPerQOS`.
    pub(crate) cgroup: Option<Cgroup>,
    /// The containers that are running, each name once.
    pub(crate) containers: Vec<(&'a ContainerInstance, Cgroup)>,
    /// Those that are running and have no cgroup on the node, as in a virtual machine. Only the runtime can measure them.
    pub(crate) without_cgroup: Vec<&'a ContainerInstance>,
}

impl LivePod<'_> {
    /// Reads the pod's cgroup, or where there is none, adds up its containers.
    pub(crate) fn total(&self, read: impl Fn(&Cgroup) -> Option<u64>) -> Option<u64> {
        match &self.cgroup {
            Some(cgroup) => read(cgroup),
            None if !self.without_cgroup.is_empty() => None,
            None => self.containers.iter().filter_map(|(_, cgroup)| read(cgroup)).reduce(u64::saturating_add),
        }
    }

    pub(crate) fn working_set_bytes(&self) -> Option<u64> {
        self.total(|cgroup| Some(cgroup.memory()?.working_set_bytes))
    }

    pub(crate) fn processes(&self) -> Option<u64> {
        self.total(|cgroup| cgroup.exists().then(|| cgroup.processes().len() as u64))
    }
}

impl Node {
    /// For a report. Each pod's cgroups are held open, so the pods are to be read one at a time.
    pub(crate) fn live_pods<'a>(
        &self,
        views: impl IntoIterator<Item = &'a PodView>,
    ) -> impl Iterator<Item = LivePod<'a>> {
        let classes = self.cgroups().held_classes();
        let cgroup = move |pod: &Pod| classes.pod(pod.uid(), QosClass::of(pod));
        views.into_iter().filter_map(move |view| self.live_pod_in(cgroup(&view.pod), view))
    }

    /// `None` for a pod that has neither a ready sandbox nor a running container.
    pub(crate) fn live_pod<'a>(&self, view: &'a PodView) -> Option<LivePod<'a>> {
        self.live_pod_in(self.cgroups().pod(view.pod.uid(), QosClass::of(&view.pod)), view)
    }

    fn live_pod_in<'a>(&self, cgroup: Option<Cgroup>, view: &'a PodView) -> Option<LivePod<'a>> {
        let (cgroups, observation) = (self.cgroups(), &view.observation);
        let sandbox = observation.latest_sandbox()?;
        let instances = view.pod.containers().filter_map(|(_, container)| observation.latest_instance(&container.name));
        let mut pod = LivePod { view, sandbox, cgroup, containers: Vec::new(), without_cgroup: Vec::new() };
        for instance in instances.filter(|instance| instance.state == InstanceState::Running) {
            match cgroups.container(pod.cgroup.as_ref(), &instance.id) {
                Some(cgroup) => pod.containers.push((instance, cgroup)),
                None => pod.without_cgroup.push(instance),
            }
        }
        (sandbox.ready || !pod.containers.is_empty() || !pod.without_cgroup.is_empty()).then_some(pod)
    }

    /// The pod's interfaces, and the cgroup of the process through which they were seen.
    pub(crate) fn network(&self, pod: &LivePod<'_>) -> Option<(Cgroup, Vec<machine::Interface>)> {
        let sandbox = self.cgroups().sandbox(pod.cgroup.as_ref(), &pod.sandbox.id);
        sandbox.iter().chain(pod.containers.iter().map(|(_, cgroup)| cgroup)).find_map(|cgroup| {
            let interfaces = machine::interfaces(&self.settings.host_root, *cgroup.processes().first()?)?;
            Some((cgroup.clone(), interfaces))
        })
    }

    pub(crate) fn log_dir(&self, pod: &Pod, container: &str) -> PathBuf {
        layout::pod_log_dir(&self.settings.pod_logs_dir, pod).join(container)
    }

    /// The cgroups of the agent, the runtime and all pods, under the Summary API's names.
    pub(crate) fn system_cgroups(&self) -> impl Iterator<Item = (&'static str, Cgroup)> {
        let cgroups = self.cgroups();
        let runtime = self.settings.runtime_cgroup.as_deref().filter(|path| !path.is_empty());
        let all = [
            ("kubelet", cgroups.own()),
            ("runtime", runtime.map(|path| cgroups.at(path))),
            ("pods", cgroups.all_pods()),
        ];
        all.into_iter().filter_map(|(name, cgroup)| Some((name, cgroup.filter(Cgroup::exists)?)))
    }
}

/// When a cgroup that no container stands for was made.
pub(crate) fn created(cgroup: &Cgroup) -> Option<Timestamp> {
    cgroup.created()?.try_into().ok()
}
