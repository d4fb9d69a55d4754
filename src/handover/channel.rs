//! Carries records and descriptors between the two programs.
//!
//! ```text
//! message: | length of the record: u64 | descriptors: u64 | a byte for each group of descriptors | record |
//! ```

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};

use super::Record;

/// The kernel takes up to 253 at once.
const GROUP: usize = 250;

/// It blocks.
pub struct Channel(pub UnixStream);

impl Channel {
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.0.set_read_timeout(Some(timeout)).and_then(|()| self.0.set_write_timeout(Some(timeout)))
    }

    /// After a failure, later messages fail at once.
    pub fn send(&self, record: &Record, descriptors: &[BorrowedFd]) -> io::Result<()> {
        self.write(record, descriptors).inspect_err(|_| _ = self.0.shutdown(Shutdown::Write))
    }

    fn write(&self, record: &Record, descriptors: &[BorrowedFd]) -> io::Result<()> {
        (&self.0)
            .write_all([record.len(), descriptors.len()].map(|count| (count as u64).to_le_bytes()).as_flattened())?;
        for group in descriptors.chunks(GROUP) {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(GROUP))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            assert!(control.push(SendAncillaryMessage::ScmRights(group)), "there is space for a group");
            retry_on_intr(|| sendmsg(&self.0, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL))?;
        }
        (&self.0).write_all(&record.0)
    }

    /// Waits for the first byte of a message, or for the end.
    pub fn has_news(&self) -> bool {
        let peeked = rustix::net::recv(&self.0, &mut [0], RecvFlags::PEEK).map_err(io::Error::from);
        !peeked.is_err_and(|error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted))
    }

    pub fn receive(&self) -> io::Result<(Record, Vec<OwnedFd>)> {
        let (mut header, mut descriptors, mut bytes) = ([[0; 8]; 2], Vec::new(), Vec::new());
        (&self.0).read_exact(header.as_flattened_mut())?;
        let [len, count] = header.map(u64::from_le_bytes);
        while (descriptors.len() as u64) < count {
            let wanted = count.min((descriptors.len() + GROUP) as u64);
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(GROUP))];
            let (mut control, flags) = (RecvAncillaryBuffer::new(&mut space), RecvFlags::CMSG_CLOEXEC);
            if retry_on_intr(|| recvmsg(&self.0, &mut [IoSliceMut::new(&mut [0])], &mut control, flags))?.bytes == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(group) = message {
                    descriptors.extend(group);
                }
            }
            if descriptors.len() as u64 != wanted {
                return Err(io::Error::other("some sockets were lost on the way; see `ulimit -n`"));
            }
        }
        // The length is not trusted with memory before its bytes have come.
        if (&self.0).take(len).read_to_end(&mut bytes)? as u64 != len {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok((Record(bytes), descriptors))
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn each_message_comes_with_its_own_descriptors() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (ours, theirs, file) = (Channel(ours), Channel(theirs), tempfile::tempfile().unwrap());
        let counts = [1, 0, GROUP, GROUP + 1, 0];
        for count in counts {
            ours.send(Record::default().put_number("count", count as u64), &vec![file.as_fd(); count]).unwrap();
        }
        drop(ours);
        for count in counts {
            let (record, descriptors) = theirs.receive().unwrap();
            assert_eq!((record.fields().number("count"), descriptors.len()), (count as u64, count));
        }
        assert_eq!(theirs.receive().err().unwrap().kind(), ErrorKind::UnexpectedEof);
    }
}
