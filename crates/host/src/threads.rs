//! Keeps long or frequent work from holding up the other tasks of its thread.

use std::{future::poll_fn, pin::pin, task::Poll};

use tokio::runtime::{Handle, RuntimeFlavor};

/// Runs work on so many bytes: in place if they are few, and otherwise as [`blocking`] does.
pub fn offload_if_large<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > 256 << 10 { blocking(work) } else { work() }
}

/// Runs work that may take milliseconds, without holding up the heartbeats that share its thread.
pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
    if has_other_threads() { tokio::task::block_in_place(work) } else { work() }
}

/// Runs `work` on another thread, if there is one. Gives `None` if it panics.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    if has_other_threads() { tokio::task::spawn_blocking(work).await.ok() } else { Some(work()) }
}

/// Whether work can be handed to another thread. In the simulator it cannot.
pub fn has_other_threads() -> bool {
    Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)
}

/// Runs `task`, but each time that it is woken, the tasks that are ready go first.
///
/// tokio runs the task that was woken last before all others. One that many wake, each with a little work, would so pay its
/// fixed costs for each of them. Unlike `yield_now` this does not wait for the sockets to be polled.
pub async fn in_turn<F: Future>(task: F) -> F::Output {
    let (mut task, mut has_waited) = (pin!(task), false);
    poll_fn(|cx| {
        if std::mem::take(&mut has_waited) {
            return task.as_mut().poll(cx);
        }
        has_waited = true;
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn a_task_in_turn_takes_the_work_of_all_that_were_ready_at_once() {
        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
        let taken = tokio::spawn(in_turn(async move {
            for sender in vec![sender; 10] {
                tokio::spawn(async move { sender.send(()) });
            }
            receiver.recv_many(&mut Vec::new(), 100).await
        }));
        assert_eq!(taken.await.unwrap(), 10);
    }
}
