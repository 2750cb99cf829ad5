//! Pairs up the ends of connections and pipes that one pass over the open files has found, to tell
//! which cgroup is the caller on each and which serves it.

use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use cgmeter_abi::files::{InetEnd, OpenEnd};
use foldhash::HashMap;

/// The most cgroups that are kept as holding one end. A descriptor that more have was only inherited.
const MOST_HOLDERS: usize = 8;

/// The serving ends of a pass, by all that a calling end can know of them.
#[derive(Default)]
pub struct Servers<'a> {
    /// By [`OpenEnd::kind`] and [`OpenEnd::id`].
    ends: Holders<'a, (u32, u64)>,
    /// By kind, namespace, address and port.
    inet_listeners: Holders<'a, (u32, u64, IpAddr, u32)>,
    /// By name.
    unix_listeners: Holders<'a, u64>,
    /// The namespace in which each address is local, or `None` if it is in several.
    namespaces: HashMap<IpAddr, Option<u64>>,
}

struct Holders<'a, K>(HashMap<K, Vec<&'a OpenEnd>>);

impl<'a> Servers<'a> {
    pub fn among(ends: &'a [OpenEnd]) -> Self {
        let mut servers = Self::default();
        for end in ends {
            let InetEnd { namespace, local_address, local_port, .. } = end.inet;
            match end.kind {
                OpenEnd::TCP_ACCEPTED | OpenEnd::UNIX_CONNECTED | OpenEnd::PIPE_READER => {
                    servers.ends.add((end.kind, end.id), end);
                }
                OpenEnd::TCP_LISTENER | OpenEnd::DNS_SERVER => {
                    let key = (end.kind, namespace, ip(local_address), local_port);
                    servers.inet_listeners.add(key, end);
                }
                OpenEnd::UNIX_LISTENER => servers.unix_listeners.add(end.unix.name, end),
                _ => {}
            }
            if local_port != 0 {
                let known = servers.namespaces.entry(ip(local_address)).or_insert(Some(namespace));
                known.take_if(|known| *known != namespace);
            }
        }
        servers
    }

    /// The end that serves this one, once for each cgroup that holds it, in the order of their processes'
    /// ids. There is none unless it is a caller's, and its server is on this host.
    ///
    /// A connection that has yet to be accepted, or that its server has closed, is put down to the listener.
    pub fn of(&self, end: &OpenEnd) -> &[&'a OpenEnd] {
        let holders = match end.kind {
            OpenEnd::PIPE_WRITER => self.ends.get(&(OpenEnd::PIPE_READER, end.id)),
            OpenEnd::TCP_OPENED => self
                .ends
                .get(&(OpenEnd::TCP_ACCEPTED, end.id))
                .or_else(|| self.listener_for(OpenEnd::TCP_LISTENER, &end.inet)),
            OpenEnd::DNS_CLIENT => self.listener_for(OpenEnd::DNS_SERVER, &end.inet),
            OpenEnd::UNIX_CONNECTED if self.has_opened(end) => self
                .ends
                .get(&(OpenEnd::UNIX_CONNECTED, end.unix.peer))
                .or_else(|| self.unix_listeners.get(&end.unix.peer_name)),
            // One that fills a `socketpair` uses it as a pipe.
            OpenEnd::UNIX_CONNECTED if end.queues.is_full != 0 && end.unix.name == 0 => {
                self.ends.get(&(OpenEnd::UNIX_CONNECTED, end.unix.peer))
            }
            _ => None,
        };
        holders.unwrap_or_default()
    }

    /// The listener from which a connection was accepted.
    pub fn listener_of(&self, accepted: &InetEnd) -> Option<&'a OpenEnd> {
        let InetEnd { namespace, local_address, local_port, .. } = *accepted;
        self.listener_at(OpenEnd::TCP_LISTENER, namespace, ip(local_address), local_port)?
            .last()
            .copied()
    }

    /// The accepted end of a Unix connection has its listener's name. The other seldom has one, and
    /// those of a `socketpair` have none.
    fn has_opened(&self, end: &OpenEnd) -> bool {
        let peer_has_listeners_name = self.unix_listeners.get(&end.unix.peer_name).is_some();
        let only_peer_has_name = end.unix.name == 0 && end.unix.peer_name != 0;
        peer_has_listeners_name || only_peer_has_name
    }

    fn listener_for(&self, kind: u32, opened: &InetEnd) -> Option<&[&'a OpenEnd]> {
        let remote = ip(opened.remote_address);
        let namespace = if stays_within(opened) {
            opened.namespace
        } else {
            (*self.namespaces.get(&remote)?)?
        };
        self.listener_at(kind, namespace, remote, opened.remote_port)
    }

    fn listener_at(
        &self,
        kind: u32,
        namespace: u64,
        address: IpAddr,
        port: u32,
    ) -> Option<&[&'a OpenEnd]> {
        let any_of_its_family = match address {
            IpAddr::V4(_) => IpAddr::from([0_u8; 4]),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        // The kernel prefers them in this order. A listener on `::` takes IPv4 too.
        [address, any_of_its_family, Ipv6Addr::UNSPECIFIED.into()]
            .into_iter()
            .find_map(|address| self.inet_listeners.get(&(kind, namespace, address, port)))
    }
}

/// Whether a connection does not leave its network namespace.
pub fn stays_within(end: &InetEnd) -> bool {
    let remote = ip(end.remote_address);
    remote.is_loopback() || remote == ip(end.local_address)
}

pub fn remote_address(end: &InetEnd) -> SocketAddr {
    SocketAddr::new(ip(end.remote_address), end.remote_port as u16)
}

fn ip(words: [u32; 4]) -> IpAddr {
    Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(words)).to_canonical()
}

impl<K> Default for Holders<'_, K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<'a, K: Eq + Hash> Holders<'a, K> {
    fn add(&mut self, key: K, end: &'a OpenEnd) {
        let holders = self.0.entry(key).or_default();
        if holders.len() < MOST_HOLDERS && holders.iter().all(|known| known.cgroup != end.cgroup) {
            holders.push(end);
        }
    }

    fn get(&self, key: &K) -> Option<&[&'a OpenEnd]> {
        self.0.get(key).map(Vec::as_slice)
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use cgmeter_abi::CgroupId;
    use cgmeter_abi::files::UnixEnd;

    use super::*;

    fn end(cgroup: u64, kind: u32, id: u64) -> OpenEnd {
        OpenEnd { cgroup: CgroupId(cgroup), kind, id, ..OpenEnd::zeroed() }
    }

    fn tcp(end: OpenEnd, namespace: u64, local: &str, remote: &str) -> OpenEnd {
        let [(local_address, local_port), (remote_address, remote_port)] =
            [local, remote].map(|text| {
                let socket: SocketAddr = text.parse().unwrap();
                let address = match socket.ip() {
                    IpAddr::V4(address) => address.to_ipv6_mapped(),
                    IpAddr::V6(address) => address,
                };
                (bytemuck::cast(address.octets()), socket.port().into())
            });
        let inet = InetEnd { namespace, local_address, remote_address, local_port, remote_port };
        OpenEnd { inet, ..end }
    }

    fn listener(cgroup: u64, namespace: u64, local: &str) -> OpenEnd {
        tcp(end(cgroup, OpenEnd::TCP_LISTENER, 0), namespace, local, "[::]:0")
    }

    /// A connection of the cgroup 1, in the namespace 1, with the id 7.
    fn opened(local: &str, remote: &str) -> OpenEnd {
        tcp(end(1, OpenEnd::TCP_OPENED, 7), 1, local, remote)
    }

    fn unix(cgroup: u64, kind: u32, [id, peer]: [u64; 2], [name, peer_name]: [u64; 2]) -> OpenEnd {
        OpenEnd { unix: UnixEnd { peer, name, peer_name }, ..end(cgroup, kind, id) }
    }

    /// `expected` are the callers and their servers.
    fn check(ends: &[OpenEnd], expected: &[(u64, u64)]) {
        let servers = Servers::among(ends);
        let calls = ends
            .iter()
            .flat_map(|end| servers.of(end).iter().map(|server| (end.cgroup.0, server.cgroup.0)));
        assert_eq!(Vec::from_iter(calls), expected);
    }

    #[test]
    fn a_translated_connection_is_paired_by_its_sequence_numbers() {
        let accepted =
            tcp(end(2, OpenEnd::TCP_ACCEPTED, 7), 2, "10.0.0.2:8080", "10.0.0.254:61000");
        check(&[opened("10.0.0.1:4000", "10.96.0.1:80"), accepted], &[(1, 2)]);
    }

    #[test]
    fn whoever_accepted_comes_before_whoever_listens() {
        let accepted = tcp(end(2, OpenEnd::TCP_ACCEPTED, 7), 1, "127.0.0.1:80", "127.0.0.1:4000");
        let caller = opened("127.0.0.1:4000", "127.0.0.1:80");
        check(&[caller, listener(3, 1, "0.0.0.0:80"), accepted], &[(1, 2)]);
        check(&[caller, listener(3, 1, "0.0.0.0:80")], &[(1, 3)]);
        check(&[caller, listener(3, 1, "[::]:80"), listener(4, 1, "127.0.0.1:80")], &[(1, 4)]);
    }

    #[test]
    fn a_listener_on_the_same_port_elsewhere_is_not_the_server() {
        check(&[opened("127.0.0.1:4000", "127.0.0.1:80"), listener(2, 2, "0.0.0.0:80")], &[]);
        check(&[opened("10.0.0.1:4000", "192.0.2.1:80"), listener(2, 1, "0.0.0.0:80")], &[]);
        check(&[opened("[::1]:4000", "[::1]:80"), listener(2, 1, "0.0.0.0:80")], &[]);
    }

    #[test]
    fn a_listener_in_another_namespace_is_found_if_its_address_is_unique() {
        let caller = opened("10.0.0.1:4000", "10.0.0.2:80");
        let busy = tcp(end(2, OpenEnd::TCP_ACCEPTED, 8), 2, "10.0.0.2:80", "10.0.0.9:5000");
        let ends = [caller, listener(2, 2, "[::]:80"), busy, listener(3, 3, "10.0.0.2:80")];
        check(&ends[..3], &[(1, 2)]);
        check(&ends, &[]);
    }

    #[test]
    fn a_unix_connection_has_a_caller_and_a_socket_pair_has_none() {
        let connected = |cgroup, ids, names| unix(cgroup, OpenEnd::UNIX_CONNECTED, ids, names);
        let listener = unix(3, OpenEnd::UNIX_LISTENER, [30, 0], [99, 0]);
        for own_name in [0, 55] {
            let caller = connected(1, [10, 20], [own_name, 99]);
            check(&[caller, connected(2, [20, 10], [99, own_name]), listener], &[(1, 2)]);
            check(&[caller, listener], &[(1, 3)]);
        }
        check(&[connected(1, [10, 20], [0, 0]), connected(2, [20, 10], [0, 0])], &[]);
    }

    #[test]
    fn a_pipes_writer_calls_its_reader() {
        let reader = |cgroup, id| end(cgroup, OpenEnd::PIPE_READER, id);
        check(
            &[end(1, OpenEnd::PIPE_WRITER, 7), reader(2, 7), reader(2, 7), reader(3, 8)],
            &[(1, 2)],
        );
    }
}
