//! The plugins of one kind that are registered now.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use futures::future::BoxFuture;
use tokio::sync::watch;

/// During an upgrade a name has two instances. The newer one gets the calls, and the other takes over if it leaves.
pub(crate) struct PluginRegistry<T>(watch::Sender<Vec<Instance<T>>>);

pub(crate) struct Instance<T> {
    name: String,
    created: SystemTime,
    plugin: Arc<T>,
}

/// Keeps an instance in the registry until it is dropped.
pub(crate) struct Registration<T> {
    registry: PluginRegistry<T>,
    plugin: Arc<T>,
}

impl<T: Send + Sync + 'static> PluginRegistry<T> {
    pub(crate) fn new() -> Self {
        Self(watch::Sender::default())
    }

    pub(crate) fn join(&self, name: &str, created: SystemTime, plugin: Arc<T>) -> Registration<T> {
        self.0.send_modify(|all| {
            let place = all.partition_point(|other| other.created <= created);
            all.insert(place, Instance { name: name.to_owned(), created, plugin: plugin.clone() });
        });
        Registration { registry: self.clone(), plugin }
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<T>> {
        self.0.borrow().iter().rfind(|each| each.name == name).map(|each| each.plugin.clone())
    }

    pub(crate) fn all(&self) -> BTreeMap<String, Arc<T>> {
        self.0.borrow().iter().map(|each| (each.name.clone(), each.plugin.clone())).collect()
    }

    pub(crate) fn changes(&self) -> watch::Receiver<Vec<Instance<T>>> {
        self.0.subscribe()
    }

    /// Wakes those who follow [`Self::changes`], for a change within a plugin.
    pub(crate) fn announce_change(&self) {
        self.0.send_modify(|_| {});
    }

    /// Ends once a plugin of this name is registered, which may be at once.
    pub(crate) fn arrival(&self, name: &str) -> BoxFuture<'static, ()> {
        self.successor(name, None)
    }

    /// Ends once an instance other than `known` gets the calls for this name.
    pub(crate) fn successor(&self, name: &str, known: Option<Arc<T>>) -> BoxFuture<'static, ()> {
        let (registry, name) = (self.clone(), name.to_owned());
        Box::pin(async move {
            let mut changes = registry.changes();
            let is_new = |current: Arc<T>| !known.as_ref().is_some_and(|known| Arc::ptr_eq(known, &current));
            while !registry.get(&name).is_some_and(is_new) && changes.changed().await.is_ok() {}
        })
    }
}

impl<T> Clone for PluginRegistry<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Drop for Registration<T> {
    fn drop(&mut self) {
        self.registry.0.send_modify(|all| all.retain(|each| !Arc::ptr_eq(&each.plugin, &self.plugin)));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_newer_instance_gets_the_calls_whichever_registers_first() {
        let registry = PluginRegistry::new();
        let new = registry.join("d", SystemTime::UNIX_EPOCH + Duration::from_secs(1), Arc::new("new"));
        let old = registry.join("d", SystemTime::UNIX_EPOCH, Arc::new("old"));
        assert_eq!((*registry.get("d").unwrap(), *registry.all()["d"]), ("new", "new"));
        drop(new);
        assert_eq!(*registry.get("d").unwrap(), "old");
        drop(old);
        assert!(registry.get("d").is_none());
    }
}
