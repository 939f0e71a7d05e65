//! Asks Linux about one TCP socket of this machine, given its two addresses.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

/// The kernel's number for the state of a connected TCP socket.
const TCP_ESTABLISHED: u8 = 1;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TcpSocketInfo {
    pub inode: u64,
    /// The user who opened it.
    pub uid: u32,
    /// Whether neither end has begun to close it.
    pub is_established: bool,
}

impl TcpSocketInfo {
    /// Finds the socket at `own` that is connected to `other`. Returns `None` once its last holder has closed it.
    pub fn find(own: SocketAddr, other: SocketAddr) -> Option<Self> {
        let [own, other] = [own, other].map(canonical);
        // The tables in `/proc` are slow to read, but some kernels and service managers offer nothing else.
        Self::by_netlink(own, other)
            .ok()
            .or_else(|| Self::by_proc_tables(own, other))
            .filter(|socket| socket.inode != 0)
    }

    /// Sends the kernel one sock_diag(7) request, an `inet_diag_req_v2`, and reads its `inet_diag_msg` reply.
    #[cfg(target_os = "linux")]
    fn by_netlink(own: SocketAddr, other: SocketAddr) -> io::Result<Self> {
        use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, ipproto, netlink};

        const SOCK_DIAG_BY_FAMILY: u16 = 20;
        const NLM_F_REQUEST: u16 = 1;
        const REQUEST_BYTES: u32 = 72;
        const NO_SEQUENCE_OR_PORT_ID: [u8; 8] = [0; 8];
        const LOOPBACK_INTERFACE: u32 = 1;
        const ANY_STATE: [u8; 4] = [0xff; 4];
        const NO_COOKIE: [u8; 8] = [0xff; 8];
        const TCP_LISTEN: u8 = 10;
        // These are the offsets of the reply's fields.
        const MESSAGE_TYPE: usize = 4;
        const STATE: usize = 17;
        const UID: usize = 80;
        const INODE: usize = 84;

        let padded = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
            IpAddr::V6(ip) => ip.octets().into(),
        };
        let family = if own.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let request = [
            &REQUEST_BYTES.to_ne_bytes()[..],
            &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
            &NLM_F_REQUEST.to_ne_bytes(),
            &NO_SEQUENCE_OR_PORT_ID,
            &[family.as_raw() as u8, ipproto::TCP.as_raw().get() as u8, 0, 0],
            &ANY_STATE,
            &own.port().to_be_bytes(),
            &other.port().to_be_bytes(),
            &padded(own),
            &padded(other),
            &LOOPBACK_INTERFACE.to_ne_bytes(),
            &NO_COOKIE,
        ]
        .concat();
        // The read need never wait, because the kernel has answered by the time that the send returns.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let kernel = net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(netlink::SOCK_DIAG))?;
        rustix::io::retry_on_intr(|| net::send(&kernel, &request, SendFlags::empty()))?;
        let mut reply = [0u8; 512];
        let (length, _) = net::recv(&kernel, &mut reply, RecvFlags::empty())?;
        // Without such a connection, the kernel answers with an error or with whoever listens on that port.
        let is_socket = length >= INODE + 4 && reply[MESSAGE_TYPE..][..2] == SOCK_DIAG_BY_FAMILY.to_ne_bytes();
        if !is_socket || reply[STATE] == TCP_LISTEN {
            return Err(io::ErrorKind::NotFound.into());
        }
        let word = |at: usize| u32::from_ne_bytes(std::array::from_fn(|byte| reply[at + byte]));
        Ok(Self { inode: word(INODE).into(), uid: word(UID), is_established: reply[STATE] == TCP_ESTABLISHED })
    }

    #[cfg(not(target_os = "linux"))]
    fn by_netlink(_: SocketAddr, _: SocketAddr) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn by_proc_tables(own: SocketAddr, other: SocketAddr) -> Option<Self> {
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
        tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok)).find_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let [_, from, to, state, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
            let is_established = u8::from_str_radix(state, 16) == Ok(TCP_ESTABLISHED);
            let socket = Self { inode: inode.parse().ok()?, uid: uid.parse().ok()?, is_established };
            (table_address(from)? == own && table_address(to)? == other).then_some(socket)
        })
    }
}

/// Turns an IPv4-mapped IPv6 address into plain IPv4, since an IPv6 socket can reach an IPv4 one by such an address.
fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// Parses an address of `/proc/net/tcp`, which writes it as hexadecimal words in the machine's own byte order.
fn table_address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let words = hex::decode(ip).ok()?;
    let octets: Vec<_> = words.as_chunks().0.iter().flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()).collect();
    let ip = <[u8; 4]>::try_from(&*octets).map(IpAddr::from).or(<[u8; 16]>::try_from(&*octets).map(IpAddr::from));
    Some(canonical(SocketAddr::new(ip.ok()?, u16::from_str_radix(port, 16).ok()?)))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{Ipv4Addr, TcpListener, TcpStream};

    use super::*;

    #[test]
    fn netlink_and_the_tables_both_name_the_clients_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let mapped = TcpStream::connect((Ipv4Addr::LOCALHOST.to_ipv6_mapped(), local.port()));
        for client in mapped.into_iter().chain([TcpStream::connect(local).unwrap()]) {
            let (peer, opened) = (canonical(client.local_addr().unwrap()), rustix::fs::fstat(&client).unwrap());
            let expected = TcpSocketInfo { inode: opened.st_ino, uid: opened.st_uid, is_established: true };
            assert_eq!(TcpSocketInfo::by_netlink(peer, local).unwrap(), expected);
            assert_eq!(TcpSocketInfo::by_proc_tables(peer, local), Some(expected));
        }
        assert_eq!(TcpSocketInfo::find(local, local), None);
    }
}
