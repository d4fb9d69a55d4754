//! Many socket reads or writes in one system call, through io_uring.
//!
//! Every operation is non-blocking and has completed when the call returns, so the kernel never keeps a buffer.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use io_uring::{IoUring, opcode, squeue, types};
use rustix::io::Errno;

/// The size of the kernel's table of sockets, which must be within the usual limit on descriptors.
const PLACES: usize = 1024;
const VACANT: RawFd = -1;

/// One read or write.
pub struct SocketOp {
    pub socket: RawFd,
    pub buffer: Vec<u8>,
    /// For a write, where the unsent bytes start.
    pub offset: usize,
    pub result: Result<usize, Errno>,
}

impl SocketOp {
    pub fn new(socket: &impl AsRawFd, buffer: Vec<u8>, offset: usize) -> Self {
        Self { socket: socket.as_raw_fd(), buffer, offset, result: Ok(0) }
    }
}

pub struct Ring {
    ring: IoUring,
    /// The socket at each place of the kernel's table, or `VACANT`. A socket's place follows from its descriptor.
    attached: Vec<RawFd>,
}

impl Ring {
    pub const CAPACITY: usize = 32;

    /// Fails where the kernel is too old, or a sandbox forbids io_uring or the operations that we need.
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder().setup_submit_all().build(Self::CAPACITY as u32)?;
        // A sandbox may deny this call alone. Once the kernel has been offered a buffer, that would be fatal.
        ring.submit()?;
        let places = ring.submitter().register_files_sparse(PLACES as u32).map_or(0, |()| PLACES);
        let mut ring = Self { ring, attached: vec![VACANT; places] };
        let (ours, theirs) = UnixStream::pair()?;
        let mut trial = [SocketOp::new(&theirs, vec![1], 0)];
        ring.send(&mut trial);
        trial[0].result?;
        trial = [SocketOp::new(&ours, Vec::with_capacity(1), 0)];
        ring.receive(&mut trial);
        trial[0].result?;
        Ok(ring)
    }

    /// Spares the socket's transfers the search for its descriptor, if its place is free. The kernel then holds the
    /// socket open until [`Self::detach`], which must come before the descriptor is closed.
    pub fn attach(&mut self, socket: &impl AsRawFd) {
        self.replace(socket.as_raw_fd(), VACANT, socket.as_raw_fd());
    }

    /// Returns whether the socket was attached.
    pub fn detach(&mut self, socket: &impl AsRawFd) -> bool {
        self.replace(socket.as_raw_fd(), socket.as_raw_fd(), VACANT)
    }

    fn replace(&mut self, socket: RawFd, old: RawFd, new: RawFd) -> bool {
        let place = socket as usize % PLACES;
        let Some(attached) = self.attached.get_mut(place).filter(|attached| **attached == old) else { return false };
        let updated = self.ring.submitter().register_files_update(place as u32, &[new]);
        *attached = if updated.is_ok() { new } else { VACANT };
        true
    }

    /// Appends to each buffer, within its capacity.
    pub fn receive(&mut self, transfers: &mut [SocketOp]) {
        self.run(transfers, |transfer, socket| {
            let spare = transfer.buffer.spare_capacity_mut();
            let (address, len) = (spare.as_mut_ptr().cast(), spare.len().min(i32::MAX as usize) as u32);
            opcode::Recv::new(socket, address, len).flags(libc::MSG_DONTWAIT).build()
        });
        for SocketOp { buffer, result, .. } in transfers {
            // SAFETY: the kernel wrote that many bytes at the start of the spare capacity, and no more than fit.
            unsafe { buffer.set_len(buffer.len() + result.unwrap_or(0)) };
        }
    }

    pub fn send(&mut self, transfers: &mut [SocketOp]) {
        self.run(transfers, |transfer, socket| {
            let unsent = &transfer.buffer[transfer.offset..];
            let (flags, len) = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL, unsent.len().min(i32::MAX as usize) as u32);
            opcode::Send::new(socket, unsent.as_ptr(), len).flags(flags).build()
        });
    }

    /// `describe` must name only memory within the transfer's buffer.
    fn run(&mut self, transfers: &mut [SocketOp], describe: impl Fn(&mut SocketOp, types::Fd) -> squeue::Entry) {
        assert!(transfers.len() <= Self::CAPACITY);
        let entry = |transfer: &mut SocketOp| match transfer.socket as usize % PLACES {
            place if self.attached.get(place) == Some(&transfer.socket) => {
                describe(transfer, types::Fd(place as RawFd)).flags(squeue::Flags::FIXED_FILE)
            }
            _ => describe(transfer, types::Fd(transfer.socket)),
        };
        // Describing may panic, so it is all done before the kernel is told of any buffer.
        let entries: arrayvec::ArrayVec<_, { Self::CAPACITY }> =
            transfers.iter_mut().enumerate().map(|(at, transfer)| entry(transfer).user_data(at as u64)).collect();
        // SAFETY: the buffers are borrowed until we return, and we return only when every entry has completed.
        unsafe { self.ring.submission().push_multiple(&entries) }.expect("the queue is empty between calls");
        let mut outstanding = transfers.len();
        while outstanding > 0 {
            if let Err(error) = self.ring.submit_and_wait(outstanding)
                && !matches!(Errno::from_io_error(&error), Some(Errno::INTR | Errno::AGAIN | Errno::BUSY))
            {
                // Unwinding would free buffers that the kernel may still use.
                eprintln!("ostia: io_uring failed: {error}");
                std::process::abort();
            }
            for completion in self.ring.completion() {
                let result = completion.result();
                transfers[completion.user_data() as usize].result =
                    usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result));
                outstanding -= 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transfers_complete_at_once_with_their_own_results() {
        let Ok(mut ring) = Ring::new().inspect_err(|error| eprintln!("not tested, as io_uring is refused: {error}"))
        else {
            return;
        };
        let [(a, a_peer), (b, _b_peer), (c, _)] = [(); 3].map(|()| UnixStream::pair().unwrap());
        ring.attach(&a);
        ring.attach(&c);
        let mut sends = [SocketOp::new(&a_peer, b"..hello".to_vec(), 2), SocketOp::new(&c, b"x".to_vec(), 0)];
        ring.send(&mut sends);
        assert_eq!(sends.map(|transfer| transfer.result), [Ok(5), Err(Errno::PIPE)]);
        let mut reads = [&a, &b, &c].map(|socket| SocketOp::new(socket, Vec::with_capacity(8), 0));
        reads[0].buffer.push(b'>');
        ring.receive(&mut reads);
        assert_eq!(reads[0].buffer, b">hello");
        assert_eq!(reads.map(|transfer| transfer.result), [Ok(5), Err(Errno::AGAIN), Ok(0)]);
        assert!(!ring.detach(&b));
    }
}
