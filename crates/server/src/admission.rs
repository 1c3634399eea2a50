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
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore, watch},
    time::timeout,
};

use crate::{Limits, Port, reply::Refusal};

pub(crate) struct Admission {
    port: Port,
    limits: Limits,
    /// Oldest first.
    seats: Mutex<Vec<Weak<Seat>>>,
    streams: Arc<Semaphore>,
    requests: Arc<Semaphore>,
}

/// One connection's place.
pub(crate) struct Seat {
    admission: Arc<Admission>,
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
pub(crate) struct Pass {
    seat: Arc<Seat>,
    _permit: OwnedSemaphorePermit,
}

impl Admission {
    pub(crate) fn new(port: Port, limits: Limits) -> Arc<Self> {
        let [streams, requests] = [limits.streams, limits.requests].map(|count| Arc::new(Semaphore::new(count)));
        Arc::new(Self { port, limits, seats: Mutex::default(), streams, requests })
    }

    pub(crate) fn seat(self: &Arc<Self>, address: IpAddr) -> Arc<Seat> {
        let mut seats = self.seats.lock();
        seats.retain(|seat| seat.strong_count() > 0);
        // On the plain ports anyone is let in, so being busy earns no protection.
        let spare = seats.iter().filter_map(Weak::upgrade);
        let spare: Vec<_> =
            spare.filter(|seat| self.port != Port::Secure || seat.activity.borrow().under_way == 0).collect();
        if spare.len() >= self.limits.spare_connections {
            let mut counts = HashMap::<_, usize>::new();
            spare.iter().for_each(|seat| *counts.entry(seat.address).or_default() += 1);
            let rank = |seat: &&Arc<Seat>| (counts.get(&seat.address).copied(), !seat.activity.borrow().ever_let_in);
            if let Some(victim) = spare.iter().rev().max_by_key(rank) {
                victim.evicted.notify_one();
                seats.retain(|seat| seat.as_ptr() != Arc::as_ptr(victim));
            }
        }
        let activity = watch::Sender::new(Activity::default());
        let seat = Arc::new(Seat { admission: self.clone(), address, activity, evicted: Notify::new() });
        seats.push(Arc::downgrade(&seat));
        seat
    }
}

impl Seat {
    pub(crate) fn pass(self: &Arc<Self>, stream: bool) -> Result<Pass, Refusal> {
        let pool = if stream { &self.admission.streams } else { &self.admission.requests };
        let full = |_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, "Too many requests, please try again later.\n");
        let permit = pool.clone().try_acquire_owned().map_err(full)?;
        self.activity.send_modify(|now| *now = Activity { under_way: now.under_way + 1, ever_let_in: true });
        Ok(Pass { seat: self.clone(), _permit: permit })
    }

    /// Resolves when no request has been let in for too long. Refused ones and half-sent ones do not count.
    pub(crate) async fn idle(&self) {
        let (mut activity, limits) = (self.activity.subscribe(), &self.admission.limits);
        loop {
            let Ok(now) = activity.wait_for(|now| now.under_way == 0).await.map(|now| *now) else { return };
            let patience = if now.ever_let_in { limits.idle } else { limits.first_request };
            if timeout(patience, activity.changed()).await.is_err() {
                return;
            }
        }
    }

    pub(crate) fn was_ever_let_in(&self) -> bool {
        self.activity.borrow().ever_let_in
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.seat.activity.send_modify(|now| now.under_way -= 1);
    }
}
