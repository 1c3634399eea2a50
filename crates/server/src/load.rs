//! Bounds a port's connections and requests.
//!
//! A newcomer is never turned away. When there are too many connections that serve no authorized request, the address
//! with the most of them loses one, so a flood displaces only itself.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Weak},
};

use http::StatusCode;
use keelet_net::{Shares, tcp::descriptor_share};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore, watch},
    time::timeout,
};

use crate::{Limits, Port, reply::Refusal};

pub(crate) struct LoadLimiter {
    port: Port,
    limits: Limits,
    /// Oldest first.
    slots: Mutex<Vec<Weak<ConnectionSlot>>>,
    streams: Arc<Semaphore>,
    /// No pod has more than half of the streams.
    streams_by_owner: Shares,
    requests: Arc<Semaphore>,
}

/// One connection's place.
pub(crate) struct ConnectionSlot {
    limiter: Arc<LoadLimiter>,
    address: IpAddr,
    activity: watch::Sender<Activity>,
    pub evicted: Notify,
}

#[derive(Clone, Copy, Default)]
struct Activity {
    under_way: usize,
    ever_let_in: bool,
}

/// One request that was let in.
pub(crate) struct RequestPermit {
    slot: Arc<ConnectionSlot>,
    _permit: OwnedSemaphorePermit,
    _share: Option<OwnedSemaphorePermit>,
}

impl LoadLimiter {
    pub(crate) fn new(port: Port, limits: Limits) -> Arc<Self> {
        // However low `maxOpenFiles` is, callers leave most descriptors to the pods. A stream takes two or three.
        let limits = Limits {
            spare_connections: descriptor_share(limits.spare_connections, 32),
            streams: descriptor_share(limits.streams, 16),
            requests: descriptor_share(limits.requests, 32),
            ..limits
        };
        let [streams, requests] = [limits.streams, limits.requests].map(|count| Arc::new(Semaphore::new(count)));
        let streams_by_owner = Shares::new(limits.streams.div_ceil(2));
        Arc::new(Self { port, limits, slots: Mutex::default(), streams, streams_by_owner, requests })
    }

    pub(crate) fn slot(self: &Arc<Self>, address: IpAddr) -> Arc<ConnectionSlot> {
        let mut slots = self.slots.lock();
        slots.retain(|slot| slot.strong_count() > 0);
        // On the plain ports anyone is let in, so being busy earns no protection.
        let spare = slots.iter().filter_map(Weak::upgrade);
        let spare: Vec<_> =
            spare.filter(|slot| self.port != Port::Secure || slot.activity.borrow().under_way == 0).collect();
        if spare.len() >= self.limits.spare_connections {
            let mut counts = HashMap::<_, usize>::new();
            for slot in &spare {
                *counts.entry(slot.address).or_default() += 1;
            }
            let rank =
                |slot: &&Arc<ConnectionSlot>| (counts.get(&slot.address).copied(), !slot.activity.borrow().ever_let_in);
            if let Some(victim) = spare.iter().rev().max_by_key(rank) {
                victim.evicted.notify_one();
                slots.retain(|slot| slot.as_ptr() != Arc::as_ptr(victim));
            }
        }
        let activity = watch::Sender::new(Activity::default());
        let slot = Arc::new(ConnectionSlot { limiter: self.clone(), address, activity, evicted: Notify::new() });
        slots.push(Arc::downgrade(&slot));
        slot
    }
}

impl ConnectionSlot {
    /// `stream_owner` is whose share a stream takes, and `None` for any other request.
    pub(crate) fn admit(self: &Arc<Self>, stream_owner: Option<&str>) -> Result<RequestPermit, Refusal> {
        let full = || Refusal::new(StatusCode::TOO_MANY_REQUESTS, "Too many requests, please try again later.\n");
        let (pool, share) = match stream_owner {
            Some(owner) => {
                (&self.limiter.streams, Some(self.limiter.streams_by_owner.try_take(owner).ok_or_else(full)?))
            }
            None => (&self.limiter.requests, None),
        };
        let permit = pool.clone().try_acquire_owned().map_err(|_| full())?;
        self.activity.send_modify(|now| *now = Activity { under_way: now.under_way + 1, ever_let_in: true });
        Ok(RequestPermit { slot: self.clone(), _permit: permit, _share: share })
    }

    /// Resolves when no request has been let in for too long. Refused ones and half-sent ones do not count.
    pub(crate) async fn idle(&self) {
        let (mut activity, limits) = (self.activity.subscribe(), &self.limiter.limits);
        loop {
            let Ok(now) = activity.wait_for(|now| now.under_way == 0).await.map(|now| *now) else { return };
            let time_limit = if now.ever_let_in { limits.idle } else { limits.first_request };
            if timeout(time_limit, activity.changed()).await.is_err() {
                return;
            }
        }
    }

    pub(crate) fn was_ever_let_in(&self) -> bool {
        self.activity.borrow().ever_let_in
    }
}

impl Drop for RequestPermit {
    fn drop(&mut self) {
        self.slot.activity.send_modify(|now| now.under_way -= 1);
    }
}
