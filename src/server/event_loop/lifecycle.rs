//! Opens and closes a loop's connections.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Token};
use socket2::Socket;

use super::EventLoop;
use crate::instance::replication::Task;
use crate::instance::{Client, Counter};
use crate::mailbox::{Accepted, Detachment};
use crate::protocol::Session;
use crate::protocol::driver::Status;
use crate::server::connection::Connection;
use crate::server::tls::TlsFilter;

impl EventLoop<'_> {
    /// Watches the socket of the connection that is to be inserted next, and lists its client.
    pub(super) fn register(
        &mut self,
        socket: &Socket,
        peer: Option<SocketAddr>,
        id: u64,
        connected_ms: u64,
    ) -> std::io::Result<Arc<Client>> {
        let number = self.connections.vacant_key();
        let interest = Interest::READABLE | Interest::WRITABLE | Interest::PRIORITY;
        self.poller.registry().register(&mut SourceFd(&socket.as_raw_fd()), Token(number), interest)?;
        let client = Arc::new(Client {
            id,
            slot: number as u32,
            fd: socket.as_raw_fd(),
            peer: peer.map(|at| (at.ip(), at.port())),
            local: socket.local_addr().ok().and_then(|address| address.as_socket()).map(|at| (at.ip(), at.port())),
            connected_ms,
            last_active_ms: connected_ms.into(),
            locked_out: self.cx.instance.config.passwords.is_some().into(),
            ..Client::default()
        });
        assert_eq!(self.state.clients.add(Arc::clone(&client)), number, "the two slabs change together");
        Ok(client)
    }

    pub(super) fn open(&mut self, Accepted { socket, peer, listener }: Accepted) {
        let instance = self.cx.instance;
        let id = self.opened * instance.loops.len() as u64 + self.number as u64 + 1;
        let client = match self.register(&socket, peer.as_socket(), id, self.now_ms) {
            Ok(client) => client,
            Err(error) => {
                log::warn!("cannot watch a new connection: {error}");
                self.cx.counters.count(Counter::ConnectionsRejected);
                self.state.connections.fetch_sub(1, Relaxed);
                return;
            }
        };
        self.opened += 1;
        self.cx.counters.count(Counter::ConnectionsAccepted);
        match client.peer_address() {
            Some(peer) => log::trace!("connection {} opened from {peer}", client.id),
            None => log::trace!("connection {} opened", client.id),
        }
        let listen = &instance.config.listen[listener];
        let certificates = listen.tls.then(|| instance.config.certificates.as_ref().expect("TLS has certificates"));
        let tls = certificates.map(|certificates| Box::new(TlsFilter::new(certificates.accept())));
        let socket = socket.into();
        self.io.open(&socket);
        self.connections.insert(Connection::new(socket, Session::new(listen.speaks, client), tls));
    }

    pub(super) fn close(&mut self, number: usize) {
        let (socket, _) = self.remove(number);
        self.io.close(socket);
    }

    pub(super) fn detach(&mut self, Detachment { connection, address, reached }: Detachment) {
        let (replication, (socket, tls)) = (&self.cx.instance.replication, self.remove(connection.slot));
        let Some(replica) = replication.add_replica(address, self.now_ms) else { return self.io.close(socket) };
        self.io.detach(&socket);
        replication.spawn(Task::Feed { socket, tls: tls.map(|tls| tls.into_session().into()), replica, reached });
    }

    fn remove(&mut self, number: usize) -> (OwnedFd, Option<Box<TlsFilter>>) {
        let mut connection = self.connections.remove(number);
        log::trace!("connection {} closed", connection.session.client.id);
        if connection.queued {
            self.ready.retain(|&ready| ready != number);
        }
        self.budget.close(number, &mut connection.account);
        self.state.clients.remove(number);
        self.state.connections.fetch_sub(1, Relaxed);
        connection.session.close(&mut self.cx);
        // Closing alone would leave it registered while a forked child still has the descriptor.
        if let Err(error) = self.poller.registry().deregister(&mut SourceFd(&connection.socket.as_raw_fd())) {
            log::warn!("cannot stop watching a connection: {error}");
        }
        (connection.socket, connection.tls)
    }

    pub(super) fn close_idle(&mut self, timeout: Duration) {
        let is_idle = |connection: &Connection| {
            let active_ms =
                connection.session.client.last_active_ms.load(Relaxed).max(connection.account.progress_ms());
            u128::from(self.now_ms.saturating_sub(active_ms)) > timeout.as_millis()
                && connection.status != Status::Parked
                // One that has just been woken may have a popped element to collect.
                && !connection.queued
                && connection.account.waits_for().is_none()
                && !connection.session.client.listening().is_subscriber()
        };
        let idle = self.numbers_of(is_idle);
        self.cx.counters.add(Counter::IdleKicks, idle.len() as u64);
        idle.into_iter().for_each(|number| self.close(number));
    }
}
