//! Finds the pod that a command line means: `NAMESPACE/NAME`, a bare name, or a UID.

use std::collections::BTreeSet;

use keelet_model::{Failure, PodName, control::Explanation};

use crate::{agent::Agent, cli};

pub(crate) async fn explain(agent: &Agent, text: &str, namespace: Option<&str>) -> Result<Explanation, Failure> {
    match resolve(agent, text, namespace).await? {
        Meant::Named(name) => agent.explain(name).await,
        Meant::ByUid(explanation) => Ok(*explanation),
    }
}

pub(crate) async fn name(agent: &Agent, text: &str, namespace: Option<&str>) -> Result<PodName, Failure> {
    Ok(match resolve(agent, text, namespace).await? {
        Meant::Named(name) => name,
        Meant::ByUid(explanation) => PodName { namespace: explanation.pod.namespace, name: explanation.pod.name },
    })
}

#[derive(Debug, PartialEq)]
pub(crate) enum Meant {
    /// Of several pods with this name, the agent chooses the one that counts.
    Named(PodName),
    ByUid(Box<Explanation>),
}

async fn resolve(agent: &Agent, text: &str, namespace: Option<&str>) -> Result<Meant, Failure> {
    let named = cli::pod_name(text, namespace)?;
    if text.contains('/') {
        return Ok(Meant::Named(named));
    }
    match agent.find(text).await {
        Ok(found) => choose(found, named, namespace),
        // An agent that has not been restarted since an upgrade knows full names only. Any other trouble will recur.
        Err(_) => Ok(Meant::Named(named)),
    }
}

/// `named` is what the text means as a name in `namespace`, or else in `default`. A pod of that name comes first.
pub(crate) fn choose(mut found: Vec<Explanation>, named: PodName, namespace: Option<&str>) -> Result<Meant, Failure> {
    found.retain(|each| namespace.is_none_or(|namespace| each.pod.namespace == namespace));
    let word = &named.name;
    let namespaces: BTreeSet<String> =
        found.iter().filter(|each| each.pod.name == *word).map(|each| each.pod.namespace.clone()).collect();
    if namespaces.contains(&named.namespace) {
        return Ok(Meant::Named(named));
    }
    if let Some(explanation) = found.into_iter().find(|each| each.pod.uid.as_str() == word) {
        return Ok(Meant::ByUid(Box::new(explanation)));
    }
    match Vec::from_iter(namespaces).as_slice() {
        [] if namespace.is_some() => Ok(Meant::Named(named)),
        [] => Err(Failure::failed(format_args!("this node has no pod with the name or UID {word:?}"))),
        [only] => Ok(Meant::Named(PodName { namespace: only.clone(), name: word.clone() })),
        several => {
            let several = several.join(", ");
            Err(Failure::failed(format_args!("pod {word} is in several namespaces ({several}): choose one with -n")))
        }
    }
}
