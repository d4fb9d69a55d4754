//! Many socket reads or writes in one system call, through io_uring.
//!
//! Every operation is non-blocking and has completed when the call returns, so the kernel never keeps a buffer.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use io_uring::{IoUring, opcode, squeue, types};
use rustix::io::Errno;

/// One read or write.
pub struct Transfer {
    pub socket: RawFd,
    pub buffer: Vec<u8>,
    /// For a write, where the unsent bytes start.
    pub offset: usize,
    pub result: Result<usize, Errno>,
}

impl Transfer {
    pub fn new(socket: &impl AsRawFd, buffer: Vec<u8>, offset: usize) -> Self {
        Self { socket: socket.as_raw_fd(), buffer, offset, result: Ok(0) }
    }
}

pub struct Ring(IoUring);

impl Ring {
    pub const CAPACITY: usize = 32;

    /// Fails where the kernel is too old, or a sandbox forbids io_uring or the operations that we need.
    pub fn new() -> io::Result<Self> {
        let mut ring = Self(IoUring::builder().setup_submit_all().build(Self::CAPACITY as u32)?);
        let (ours, theirs) = UnixStream::pair()?;
        let mut trial = [Transfer::new(&theirs, vec![1], 0)];
        ring.send(&mut trial);
        trial[0].result?;
        trial = [Transfer::new(&ours, Vec::with_capacity(1), 0)];
        ring.receive(&mut trial);
        trial[0].result?;
        Ok(ring)
    }

    /// Appends to each buffer, within its capacity.
    pub fn receive(&mut self, transfers: &mut [Transfer]) {
        self.run(transfers, |transfer| {
            let spare = transfer.buffer.spare_capacity_mut();
            let (address, len) = (spare.as_mut_ptr().cast(), spare.len().min(i32::MAX as usize) as u32);
            opcode::Recv::new(types::Fd(transfer.socket), address, len).flags(libc::MSG_DONTWAIT).build()
        });
        for Transfer { buffer, result, .. } in transfers {
            // SAFETY: the kernel wrote that many bytes at the start of the spare capacity, and no more than fit.
            unsafe { buffer.set_len(buffer.len() + result.unwrap_or(0)) };
        }
    }

    pub fn send(&mut self, transfers: &mut [Transfer]) {
        self.run(transfers, |transfer| {
            let unsent = &transfer.buffer[transfer.offset..];
            let (flags, len) = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL, unsent.len().min(i32::MAX as usize) as u32);
            opcode::Send::new(types::Fd(transfer.socket), unsent.as_ptr(), len).flags(flags).build()
        });
    }

    /// `describe` must name only memory within the transfer's buffer.
    fn run(&mut self, transfers: &mut [Transfer], describe: impl Fn(&mut Transfer) -> squeue::Entry) {
        assert!(transfers.len() <= Self::CAPACITY);
        // Describing may panic, so it is all done before the kernel is told of any buffer.
        let entries: arrayvec::ArrayVec<_, { Self::CAPACITY }> =
            transfers.iter_mut().enumerate().map(|(at, transfer)| describe(transfer).user_data(at as u64)).collect();
        // SAFETY: the buffers are borrowed until we return, and we return only when every entry has completed.
        unsafe { self.0.submission().push_multiple(&entries) }.expect("the queue is empty between calls");
        let mut outstanding = transfers.len();
        while outstanding > 0 {
            if let Err(error) = self.0.submit_and_wait(outstanding)
                && !matches!(Errno::from_io_error(&error), Some(Errno::INTR | Errno::AGAIN | Errno::BUSY))
            {
                // Unwinding would free buffers that the kernel may still use.
                eprintln!("ostia: io_uring failed: {error}");
                std::process::abort();
            }
            for completion in self.0.completion() {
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
        let mut sends = [Transfer::new(&a_peer, b"..hello".to_vec(), 2), Transfer::new(&c, b"x".to_vec(), 0)];
        ring.send(&mut sends);
        assert_eq!(sends.map(|transfer| transfer.result), [Ok(5), Err(Errno::PIPE)]);
        let mut reads = [&a, &b, &c].map(|socket| Transfer::new(socket, Vec::with_capacity(8), 0));
        reads[0].buffer.push(b'>');
        ring.receive(&mut reads);
        assert_eq!(reads[0].buffer, b">hello");
        assert_eq!(reads.map(|transfer| transfer.result), [Ok(5), Err(Errno::AGAIN), Ok(0)]);
    }
}
