//! Stands in for a server on another host.
//!
//! An agent sees the sockets of every namespace, but only those in a table of descriptors. So each socket
//! here is kept in a message that is never taken off its queue, and is in the table only for a moment.

use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use clap::Args;
use rustix::event::epoll;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

const REPLY: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

#[derive(Args)]
pub struct FarHost {
    /// It answers each `GET` on this port, over IPv4 and IPv6, and discards anything else
    port: u16,
    /// A file with the milliseconds that each reply takes, which may change
    delay_from: PathBuf,
}

struct HiddenSocket {
    queue: UnixDatagram,
    epoll: OwnedFd,
}

impl FarHost {
    pub fn run(&self) -> Result<()> {
        let listener =
            HiddenSocket::new(TcpListener::bind((Ipv6Addr::UNSPECIFIED, self.port))?.into())?;
        thread::scope(|scope| {
            loop {
                listener.wait()?;
                let (stream, _) = TcpListener::from(listener.reveal()?).accept()?;
                stream.set_nodelay(true)?;
                stream.set_nonblocking(true)?;
                let connection = HiddenSocket::new(stream.into())?;
                scope.spawn(move || serve(&connection, &self.delay_from));
            }
        })
    }
}

fn serve(connection: &HiddenSocket, delay_from: &Path) -> Result<()> {
    let mut received = vec![0; 1 << 20];
    loop {
        connection.wait()?;
        let length = match TcpStream::from(connection.reveal()?).read(&mut received) {
            Ok(0) => return Ok(()),
            Err(err) if err.kind() == ErrorKind::WouldBlock => continue,
            read => read?,
        };
        if received[..length].starts_with(b"GET ") {
            // The file is empty for a moment as it is rewritten.
            let delay_ms = fs::read_to_string(delay_from)?.trim().parse().unwrap_or(0);
            thread::sleep(Duration::from_millis(delay_ms));
            TcpStream::from(connection.reveal()?).write_all(REPLY)?;
        }
    }
}

impl HiddenSocket {
    fn new(socket: OwnedFd) -> Result<Self> {
        // An epoll set watches a socket for as long as that is open, with or without a descriptor.
        let epoll = epoll::create(epoll::CreateFlags::empty())?;
        epoll::add(&epoll, &socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        let (sender, queue) = UnixDatagram::pair()?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let sockets = [socket.as_fd()];
        control.push(SendAncillaryMessage::ScmRights(&sockets));
        sendmsg(&sender, &[IoSlice::new(b"!")], &mut control, SendFlags::empty())?;
        Ok(Self { queue, epoll })
    }

    fn wait(&self) -> Result<()> {
        let mut events = [MaybeUninit::uninit()];
        rustix::io::retry_on_intr(|| epoll::wait(&self.epoll, &mut events, None).map(drop))?;
        Ok(())
    }

    /// Peeking at the message gives a new descriptor.
    fn reveal(&self) -> Result<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&self.queue, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::PEEK)?;
        let socket = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
            _ => None,
        });
        socket.context("the message has no socket")
    }
}
