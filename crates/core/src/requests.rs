//! What the pods hold of the node, kept as running sums so that no decision has to add every pod up.

use std::{collections::BTreeMap, iter, sync::Arc};

use keelet_model::{
    Quantity,
    resources::{CPU, PODS, QosClass, Resources},
};

use crate::pod::PodRecord;

/// Amounts are in millicores for CPU and whole units for the rest.
pub(crate) fn count(resource: &str, amount: Quantity) -> i64 {
    if resource == CPU { amount.millis() } else { amount.units() }
}

/// What one pod holds.
#[derive(PartialEq)]
pub(crate) struct PodRequests {
    class: QosClass,
    requests: Arc<Resources>,
}

impl PodRequests {
    pub(crate) fn of(record: &PodRecord) -> Option<Self> {
        record.holds_resources().then(|| Self { class: record.qos, requests: record.requests.clone() })
    }

    fn amounts(&self) -> impl Iterator<Item = (&str, i64)> {
        let requests = self.requests.iter().filter(|(resource, _)| *resource != PODS);
        iter::once((PODS, 1)).chain(requests.map(|(resource, amount)| (resource.as_str(), count(resource, *amount))))
    }
}

/// The sums are wider than the amounts, so that subtracting a pod always undoes adding it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RequestTotals(BTreeMap<(QosClass, String), i128>);

impl RequestTotals {
    pub(crate) fn add(&mut self, pod: &PodRequests) {
        self.change(pod, 1);
    }

    pub(crate) fn subtract(&mut self, pod: &PodRequests) {
        self.change(pod, -1);
    }

    fn change(&mut self, pod: &PodRequests, sign: i128) {
        for (resource, amount) in pod.amounts() {
            *self.0.entry((pod.class, resource.to_owned())).or_default() += sign * i128::from(amount);
        }
        self.0.retain(|_, sum| *sum != 0);
    }

    pub(crate) fn held(&self, resource: &str, by: impl Fn(QosClass) -> bool) -> i64 {
        let sums = self.0.iter().filter(|((class, each), _)| each == resource && by(*class));
        sums.map(|(_, sum)| sum).sum::<i128>().try_into().unwrap_or(i64::MAX)
    }
}

impl FromIterator<PodRequests> for RequestTotals {
    fn from_iter<I: IntoIterator<Item = PodRequests>>(pods: I) -> Self {
        let mut totals = Self::default();
        for pod in pods {
            totals.add(&pod);
        }
        totals
    }
}
