//! The addresses that the host's interfaces have.

use std::{
    ffi::CStr,
    io,
    net::{IpAddr, Ipv4Addr},
    os::fd::OwnedFd,
    sync::Arc,
};

use parking_lot::Mutex;
use rustix::{
    io::Errno,
    net::{AddressFamily, RecvFlags, SocketFlags, SocketType, netlink::SocketAddrNetlink},
};

/// A listing goes through every pod's interface, so it is kept until the kernel announces a change. Cheap to clone.
#[derive(Clone, Default)]
pub struct AssignedAddresses(Arc<Mutex<Option<Listing>>>);

struct Listing {
    addresses: Arc<[Assigned]>,
    /// It has something to read once they may be out of date.
    changes: OwnedFd,
}

pub(super) struct Assigned {
    pub(super) interface: String,
    pub(super) up: bool,
    pub(super) ip: IpAddr,
}

impl AssignedAddresses {
    /// It blocks.
    pub(super) fn list(&self) -> io::Result<Arc<[Assigned]>> {
        let is_current = |listing: &Listing| {
            rustix::net::recv(&listing.changes, &mut [0; 1], RecvFlags::DONTWAIT) == Err(Errno::AGAIN)
        };
        let mut last = self.0.lock();
        let listing = match last.take().filter(is_current) {
            Some(listing) => listing,
            // The subscription comes first, so that no change falls between the two.
            None => Listing { changes: subscribe()?, addresses: read()?.into() },
        };
        Ok(last.insert(listing).addresses.clone())
    }
}

fn subscribe() -> io::Result<OwnedFd> {
    let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
    let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    // One message says all that is needed.
    rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 0)?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups.unsigned_abs()))?;
    Ok(socket)
}

#[expect(unsafe_code, reason = "the standard library does not list interfaces")]
fn read() -> io::Result<Vec<Assigned>> {
    let mut list = std::ptr::null_mut();
    // SAFETY: the argument is a valid place for a pointer.
    if unsafe { libc::getifaddrs(&raw mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let (mut found, mut next) = (Vec::new(), list);
    // SAFETY: until it is freed at the end, the list is a chain of valid entries that ends in null. Each has a
    // NUL-terminated name, and an address that is null or of the type that its family names.
    unsafe {
        while let Some(entry) = next.as_ref() {
            next = entry.ifa_next;
            let ip = match entry.ifa_addr.as_ref().map(|address| i32::from(address.sa_family)) {
                Some(libc::AF_INET) => {
                    let address = entry.ifa_addr.cast::<libc::sockaddr_in>().read_unaligned();
                    IpAddr::V4(Ipv4Addr::from(address.sin_addr.s_addr.to_ne_bytes()))
                }
                Some(libc::AF_INET6) => {
                    entry.ifa_addr.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into()
                }
                _ => continue,
            };
            // An IPv4 address may carry a label, such as `eth0:1`.
            let label = CStr::from_ptr(entry.ifa_name).to_string_lossy();
            let interface = label.split(':').next().unwrap_or_default().to_owned();
            found.push(Assigned { interface, up: entry.ifa_flags & libc::IFF_UP.unsigned_abs() != 0, ip });
        }
        libc::freeifaddrs(list);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(unsafe_code, reason = "the test's thread takes a network of its own")]
    fn a_listing_is_kept_until_an_address_or_a_link_changes() {
        // SAFETY: the thread goes on sharing its descriptors.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
        let assigned = AssignedAddresses::default();
        for (change, expected) in [
            ("address add 192.0.2.1/32 dev lo label lo:1", Some(false)),
            ("link set lo up", Some(true)),
            ("address del 192.0.2.1/32 dev lo", None),
        ] {
            let before = assigned.list().unwrap();
            // Once the link is up, IPv6 announces its address in its own time.
            assert!(expected.is_none() || Arc::ptr_eq(&before, &assigned.list().unwrap()));
            assert!(std::process::Command::new("ip").args(change.split(' ')).status().unwrap().success());
            let after = assigned.list().unwrap();
            let found = after.iter().find(|each| each.ip == Ipv4Addr::new(192, 0, 2, 1) && each.interface == "lo");
            assert_eq!(found.map(|each| each.up), expected, "{change}");
        }
    }
}
