//! Sockets served by io_uring: one system call sends every queued batch and collects every reply.
//!
//! Each socket has one standing receive, which takes buffers from a shared pool.
//! Invariant: memory that the kernel may use (a pool buffer that it has not handed back, the list
//! of such buffers, and the bytes of a send in flight) is not changed, moved or freed.

use std::collections::VecDeque;
use std::io;
use std::mem::{self, ManuallyDrop};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use io_uring::types::{BufRingEntry, CancelBuilder, Fixed, SubmitArgs, Timespec};
use io_uring::{IoUring, cqueue, opcode, squeue};
use socket2::Socket;

use crate::net::{Broken, Transport, closed, uninterrupted};

const BUFFERS: u16 = 128;
/// Not a power of two, so that the buffers' first lines do not compete for one cache set.
const BUFFER_LEN: usize = 64 * 1024 + 1088;
const GROUP: u16 = 0;
/// Marks a send in an operation's `user_data`. The other bits are the connection.
const SEND: u64 = 1 << 32;

/// The list through which buffers are offered to the kernel. It must start a page.
#[repr(C, align(65536))]
struct Offers([BufRingEntry; BUFFERS as usize]);

#[derive(Default)]
struct Outbox {
    queued: Vec<u8>,
    /// Not empty exactly while the kernel has a send for this connection.
    in_flight: Vec<u8>,
    sent: usize,
}

pub struct Ring {
    ring: IoUring,
    /// These two are leaked boxes, which `drop` frees.
    offers: *mut Offers,
    pool: *mut [u8],
    offered: u16,
    /// The buffer behind the slice that `receive` last returned.
    lent: Option<u16>,
    outboxes: ManuallyDrop<Vec<Outbox>>,
    /// Connections whose standing receive has ended, to be renewed once there are buffers again.
    unarmed: VecDeque<u32>,
}

impl Ring {
    /// Fails where io_uring is forbidden or older than Linux 6.1.
    pub fn new(sockets: &[&Socket]) -> io::Result<Self> {
        let entries = (sockets.len() as u32 * 2).clamp(256, 16_384);
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .build(entries)?;
        let descriptors: Vec<_> = sockets.iter().map(|socket| socket.as_raw_fd()).collect();
        uninterrupted(|| ring.submitter().register_files(&descriptors))?;
        // SAFETY: an entry is plain integers, for which zero is a value.
        let offers: Box<Offers> = Box::new(unsafe { mem::zeroed() });
        let mut this = Self {
            ring,
            offers: Box::into_raw(offers),
            pool: Box::into_raw(vec![0; usize::from(BUFFERS) * BUFFER_LEN].into_boxed_slice()),
            offered: 0,
            lent: None,
            outboxes: ManuallyDrop::new(sockets.iter().map(|_| Outbox::default()).collect()),
            unarmed: (0..sockets.len() as u32).collect(),
        };
        // SAFETY: `offers` is page-aligned and has `BUFFERS` entries. `drop` unregisters it first.
        unsafe {
            this.ring.submitter().register_buf_ring_with_flags(this.offers as u64, BUFFERS, GROUP, 0)?;
        }
        (0..BUFFERS).for_each(|buffer| this.offer(buffer));
        Ok(this)
    }

    fn buffer_start(&self, buffer: u16) -> *mut u8 {
        self.pool.cast::<u8>().wrapping_add(usize::from(buffer) * BUFFER_LEN)
    }

    /// Gives the kernel a buffer that it does not hold.
    fn offer(&mut self, buffer: u16) {
        let first = self.offers.cast::<BufRingEntry>();
        // SAFETY: the index is in bounds. The list has an entry for every buffer and the kernel
        // lacks this one, so it has consumed the entry after its last.
        let entry = unsafe { &mut *first.add(usize::from(self.offered % BUFFERS)) };
        entry.set_addr(self.buffer_start(buffer) as u64);
        entry.set_len(BUFFER_LEN as u32);
        entry.set_bid(buffer);
        self.offered = self.offered.wrapping_add(1);
        // SAFETY: `first` starts a live list, whose tail is an aligned u16 that only we write.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(first).cast_mut()) };
        tail.store(self.offered, Ordering::Release);
    }

    /// Queues an operation that uses no memory but that which the module's invariant covers.
    fn push(&mut self, operation: &squeue::Entry) -> io::Result<()> {
        // SAFETY: both callers pass such an operation, so its memory outlives it.
        while unsafe { self.ring.submission().push(operation) }.is_err() {
            uninterrupted(|| self.ring.submit())?;
        }
        Ok(())
    }

    /// Sends the rest of the bytes in flight, or else the queued ones.
    fn send_next(&mut self, connection: usize) -> io::Result<()> {
        let outbox = &mut self.outboxes[connection];
        if outbox.sent == outbox.in_flight.len() {
            outbox.sent = 0;
            outbox.in_flight.clear();
            if outbox.queued.is_empty() {
                return Ok(());
            }
            mem::swap(&mut outbox.queued, &mut outbox.in_flight);
        }
        let rest = &outbox.in_flight[outbox.sent..];
        let len = rest.len().min(i32::MAX as usize) as u32;
        let send = opcode::Send::new(Fixed(connection as u32), rest.as_ptr(), len);
        self.push(&send.build().user_data(SEND | connection as u64))
    }
}

impl Transport for Ring {
    const NAME: &'static str = "io_uring";

    fn outbox(&mut self, connection: usize) -> &mut Vec<u8> {
        &mut self.outboxes[connection].queued
    }

    fn send(&mut self, connection: usize) -> io::Result<()> {
        if self.outboxes[connection].in_flight.is_empty() {
            self.send_next(connection)?;
        }
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        // More receives than buffers would only fail again, so they take turns.
        for _ in 0..BUFFERS {
            let Some(connection) = self.unarmed.pop_front() else {
                break;
            };
            let receive = opcode::RecvMulti::new(Fixed(connection), GROUP);
            self.push(&receive.build().user_data(connection.into()))?;
        }
        let wanted = usize::from(!timeout.is_zero() && self.unarmed.is_empty());
        let queue = self.ring.submission();
        let nothing_to_do = queue.is_empty() && !queue.taskrun() && !queue.cq_overflow();
        drop(queue);
        if wanted == 0 && nothing_to_do {
            return Ok(());
        }
        let timeout = Timespec::from(timeout);
        match self.ring.submitter().submit_with_args(wanted, &SubmitArgs::new().timespec(&timeout)) {
            Err(error) if !matches!(error.raw_os_error(), Some(libc::ETIME | libc::EINTR | libc::EBUSY)) => Err(error),
            _ => Ok(()),
        }
    }

    fn receive(&mut self) -> io::Result<Option<(usize, &[u8])>> {
        if let Some(buffer) = self.lent.take() {
            self.offer(buffer);
        }
        loop {
            let Some(completion) = self.ring.completion().next() else {
                return Ok(None);
            };
            let connection = completion.user_data() as u32;
            let is_send = completion.user_data() & SEND != 0;
            let is_open = completion.result() > 0 || completion.result() == -libc::ENOBUFS;
            if !is_send && is_open && !cqueue::more(completion.flags()) {
                self.unarmed.push_back(connection);
            }
            let len = match completion.result() {
                0 => return Err(Broken::error(connection as usize, closed())),
                len @ 1.. => len as usize,
                error if !is_send && -error == libc::ENOBUFS => continue,
                error => return Err(Broken::error(connection as usize, io::Error::from_raw_os_error(-error))),
            };
            if is_send {
                self.outboxes[connection as usize].sent += len;
                self.send_next(connection as usize)?;
            } else if let Some(buffer) = cqueue::buffer_select(completion.flags()) {
                self.lent = Some(buffer);
                // SAFETY: the kernel wrote `len` bytes within this buffer and handed it back. It is
                // offered again only by the next call, which ends the borrow of `self`.
                let bytes = unsafe { std::slice::from_raw_parts(self.buffer_start(buffer), len) };
                return Ok(Some((connection as usize, bytes)));
            }
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let submitter = self.ring.submitter();
        let is_gone = |result: io::Result<()>| match result {
            Ok(()) => true,
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        let cancelled = is_gone(uninterrupted(|| submitter.register_sync_cancel(None, CancelBuilder::any())));
        // If the kernel may still use the memory, leaking it is the only safe course.
        if cancelled && is_gone(submitter.unregister_buf_ring(GROUP)) {
            // SAFETY: no operation is left and the list is withdrawn, so the kernel is done with all
            // three. The pointers came from `Box::into_raw`, and nothing uses them after this.
            unsafe {
                drop(Box::from_raw(self.offers));
                drop(Box::from_raw(self.pool));
                ManuallyDrop::drop(&mut self.outboxes);
            }
        }
    }
}
