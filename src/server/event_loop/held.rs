//! Loops that are held between two turns, so that their connections can pass from one process to another.
//!
//! Describing connections changes nothing, so the old process can go on at any point. Inheriting them touches no
//! socket, so the new one can give up at any point. Neither process reads or writes a socket while its loops are held.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::EventLoop;
use crate::clock::Deadline;
use crate::command::handover::was_waiting;
use crate::handover::{Channel, Fields, Record};
use crate::instance::Instance;
use crate::instance::broker::Recipient;
use crate::protocol::Session;
use crate::server::Control;
use crate::server::connection::Connection;

/// A message ends with the connection that takes it past either of these.
const CONNECTIONS_PER_MESSAGE: usize = 250;
const MESSAGE_BYTES: usize = 256 << 10;
/// A connection with no more to send is carried whatever the others have.
const SMALL_OUTPUT_BYTES: usize = 64 << 10;

type Order = Box<dyn FnOnce(&mut EventLoop) + Send>;

/// Where each loop finds its orders.
#[derive(Default)]
#[repr(align(128))]
pub struct Hold {
    /// Some loop has yet to take its own.
    is_on: AtomicBool,
    orders: Mutex<Vec<Option<Receiver<Order>>>>,
}

impl Hold {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Acquire)
    }

    fn orders(&self) -> MutexGuard<'_, Vec<Option<Receiver<Order>>>> {
        self.orders.lock().expect("nothing panics while it holds the orders")
    }
}

/// What the loops would hand over.
#[derive(Default)]
pub struct ConnectionCounts {
    pub plain: usize,
    /// How many of those cannot be carried as they are now.
    pub unsettled: usize,
    pub encrypted: usize,
    /// No connection has had an id above this.
    pub last_id: u64,
}

/// Some connections' sockets, and a record with a field for each.
pub type Batch = (Record, Vec<OwnedFd>);

/// The loops go on when it is dropped, unless they have never served: then they end.
pub struct HeldLoops {
    orders: Vec<Sender<Order>>,
}

impl HeldLoops {
    fn ask(control: &Control) -> Self {
        let (orders, theirs) =
            control.mailboxes.iter().map(|_| channel()).map(|(ours, theirs)| (ours, Some(theirs))).unzip();
        let mut waiting = control.hold.orders();
        *waiting = theirs;
        control.hold.is_on.store(true, Release);
        Self { orders }
    }

    /// For loops that are about to start.
    pub(in crate::server) fn from_the_start(control: &Control) -> Self {
        let held = Self::ask(control);
        held.begin(|_| (), |event_loop, ()| event_loop.is_leaving = true);
        held
    }

    /// `None` if some loop does not end its turn in time.
    pub fn within(control: &Control, timeout: Duration) -> Option<Self> {
        let (held, deadline) = (Self::ask(control), Instant::now() + timeout);
        let answers = held.begin(|_| (), |_, ()| ());
        control.mailboxes.iter().for_each(|mailbox| mailbox.wake());
        let arrives = |_| answers.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok();
        (0..held.orders.len()).all(arrives).then_some(held)
    }

    fn begin<T, R>(&self, mut input: impl FnMut(usize) -> T, work: fn(&mut EventLoop, T) -> R) -> Receiver<R>
    where
        T: Send + 'static,
        R: Send + 'static,
    {
        let (answer, answers) = channel();
        for (number, orders) in self.orders.iter().enumerate() {
            let (answer, input) = (answer.clone(), input(number));
            // A loop that has ended takes no order, and whoever has stopped waiting needs no answer.
            let _ = orders.send(Box::new(move |event_loop| _ = answer.send(work(event_loop, input))));
        }
        answers
    }

    /// Has each loop do `work` with the input for its number. The results come in any order.
    fn run<T, R>(&self, input: impl FnMut(usize) -> T, work: fn(&mut EventLoop, T) -> R) -> Vec<R>
    where
        T: Send + 'static,
        R: Send + 'static,
    {
        self.begin(input, work).into_iter().collect()
    }

    /// Call it once no other thread changes the store.
    pub fn survey(&self) -> ConnectionCounts {
        self.run(|_| (), |event_loop, ()| event_loop.survey()).into_iter().fold(
            ConnectionCounts::default(),
            |all, one| ConnectionCounts {
                plain: all.plain + one.plain,
                unsettled: all.unsettled + one.unsettled,
                encrypted: all.encrypted + one.encrypted,
                last_id: all.last_id.max(one.last_id),
            },
        )
    }

    /// Sends the connections that can be carried, as [`Batch`]es.
    pub fn send(&self, channel: &Arc<Channel>) -> io::Result<()> {
        let shared = Arc::new(Mutex::new(Arc::clone(channel)));
        self.run(|_| Arc::clone(&shared), |event_loop, channel| event_loop.send(&channel)).into_iter().collect()
    }

    /// Ends the loops, whose sockets are now another process's. Those that were not carried are closed.
    pub fn leave(self) {
        self.run(
            |_| (),
            |event_loop, ()| {
                event_loop.partition_by_carried().1.into_iter().for_each(|number| event_loop.close(number));
                event_loop.acceptor.set_owns_files(false);
                event_loop.is_leaving = true;
            },
        );
    }

    /// Deals the connections among the loops, and makes them ready to be served.
    pub fn inherit(&self, instance: &Instance, batches: Vec<Batch>, last_id: u64) -> Result<(), String> {
        let (mut shares, mut dealt): (Vec<Vec<_>>, _) = (self.orders.iter().map(|_| Vec::new()).collect(), 0);
        for (record, sockets) in batches {
            for (fields, socket) in record.fields().records("connection").zip(sockets) {
                shares[dealt % self.orders.len()].push((fields.to_record(), socket));
                dealt += 1;
            }
        }
        let opened = self.run(
            |number| (std::mem::take(&mut shares[number]), last_id),
            |event_loop, (share, last_id)| {
                event_loop.read_clock();
                event_loop.opened = last_id.div_ceil(event_loop.cx.instance.loops.len() as u64);
                let open = |(record, socket): (Record, _)| Ok((event_loop.inherit(record.fields(), socket)?, record));
                let opened: Result<Vec<_>, String> = share.into_iter().map(open).collect();
                Ok((event_loop.number, opened?))
            },
        );
        let mut opened: HashMap<_, _> = opened.into_iter().collect::<Result<_, String>>()?;
        let clients = instance.loops.iter().enumerate().flat_map(|(loop_number, state)| {
            state.clients.list().into_iter().map(move |client| (client.id, Recipient { loop_number, client }))
        });
        let clients = Arc::new(clients.collect::<HashMap<_, _>>());
        let waiting = self.run(
            |number| (opened.remove(&number).unwrap_or_default(), Arc::clone(&clients)),
            |event_loop, (share, clients)| {
                let mut waiting = Vec::new();
                for (number, record) in share {
                    let (session, find) = (&mut event_loop.connections[number].session, |id| clients.get(&id).cloned());
                    session.inherit_listening(record.fields(), &mut event_loop.cx, find)?;
                    waiting.extend(was_waiting(record.fields()).then_some(number));
                }
                Ok((event_loop.number, waiting))
            },
        );
        let mut waiting: HashMap<_, _> = waiting.into_iter().collect::<Result<_, String>>()?;
        // Blocked requests run last, so that anything they cause reaches the subscribers just restored, and before any
        // other request, so that they keep their places in line.
        self.run(
            |number| waiting.remove(&number).unwrap_or_default(),
            |event_loop, waiting| {
                for number in waiting {
                    event_loop.execute(&[number]);
                    event_loop.connections[number].end_turn(&mut event_loop.buffers, false);
                }
            },
        );
        Ok(())
    }

    /// Lets loops that were held from the start serve.
    pub fn release(self) {
        self.begin(
            |_| (),
            |event_loop, ()| {
                event_loop.acceptor.set_owns_files(true);
                event_loop.is_leaving = false;
            },
        );
    }
}

impl EventLoop<'_> {
    /// Does as it is told until the hold ends. Returns whether the loop goes on.
    #[cold]
    pub(super) fn follow_orders(&mut self) -> bool {
        let hold = &self.control.hold;
        let orders = {
            let mut all = hold.orders();
            let own = all[self.number].take();
            hold.is_on.store(all.iter().any(Option::is_some), Release);
            own
        };
        orders.into_iter().flatten().for_each(|order| order(self));
        if self.is_leaving {
            // The ring would keep them open for a while.
            self.connections.iter().for_each(|(_, connection)| _ = self.io.detach(&connection.socket));
        }
        !self.is_leaving
    }

    /// The connections that can be carried as they are, and the others.
    fn partition_by_carried(&self) -> (Vec<usize>, Vec<usize>) {
        // Replies and pushes that share their bytes here take a copy each on the way.
        let mut room = self.cx.instance.connection_budget().max(self.cx.instance.store.value_limit());
        let mut fits = |bytes| bytes <= SMALL_OUTPUT_BYTES || room.checked_sub(bytes).map(|left| room = left).is_some();
        self.connections.iter().map(|(number, _)| number).partition(|&number| {
            let connection = &self.connections[number];
            connection.can_be_carried()
                && fits(connection.output.unsent_bytes() + connection.session.client.push_bytes())
        })
    }

    fn survey(&mut self) -> ConnectionCounts {
        self.read_mail();
        self.finish_pushes();
        let encrypted = self.numbers_of(|connection| connection.tls.is_some()).len();
        let (plain, last_id) = (self.connections.len() - encrypted, self.opened * self.cx.instance.loops.len() as u64);
        ConnectionCounts { plain, unsettled: self.partition_by_carried().1.len() - encrypted, encrypted, last_id }
    }

    fn send(&self, channel: &Mutex<Arc<Channel>>) -> io::Result<()> {
        let (mut record, mut sockets, mut carried) =
            (Record::default(), Vec::new(), self.partition_by_carried().0.into_iter());
        let now = self.cx.now();
        while let Some(number) = carried.next() {
            let connection = &self.connections[number];
            record.put_record("connection", |record| {
                let client = &connection.session.client;
                record
                    .put_number("id", client.id)
                    .put("peer", client.peer_address().map(|peer| peer.to_string()).unwrap_or_default());
                record.put_time("connected", Deadline(client.connected_ms), now);
                record.put_time("active", Deadline(client.last_active_ms.load(Relaxed)), now);
                connection.describe(&self.cx, record);
            });
            sockets.push(connection.socket.as_fd());
            if sockets.len() == CONNECTIONS_PER_MESSAGE || record.len() > MESSAGE_BYTES || carried.len() == 0 {
                let channel = channel.lock().expect("no loop panics while it sends");
                channel.send(&std::mem::take(&mut record), &std::mem::take(&mut sockets))?;
            }
        }
        Ok(())
    }

    /// Returns the connection's number.
    fn inherit(&mut self, fields: Fields, socket: OwnedFd) -> Result<usize, String> {
        let (socket, now) = (socket.into(), self.cx.now());
        let [connected_ms, active_ms] = ["connected", "active"].map(|name| fields.time(name, now).0.min(now.ms));
        let client = self.register(&socket, fields.text("peer").parse().ok(), fields.number("id"), connected_ms);
        let client = client.map_err(|error| format!("it cannot watch a connection: {error}"))?;
        client.last_active_ms.store(active_ms, Relaxed);
        let (session, socket) = (Session::inherit(fields, client, &mut self.cx)?, socket.into());
        self.state.connections.fetch_add(1, Relaxed);
        self.io.open(&socket);
        let number = self.connections.insert(Connection::inherit(fields, socket, session)?);
        self.make_ready(number);
        Ok(number)
    }
}
