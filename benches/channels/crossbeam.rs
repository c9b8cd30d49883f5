//! A bounded crossbeam channel.

use std::hint::black_box;

use crossbeam_channel::{Receiver, Sender};

use crate::Payload;

struct Channel(Sender<Payload>, Receiver<Payload>);

#[unsafe(no_mangle)]
extern "C" fn crossbeam_new(capacity: usize) -> Box<Channel> {
    let (sender, receiver) = crossbeam_channel::bounded(capacity);
    Box::new(Channel(sender, receiver))
}

#[unsafe(no_mangle)]
extern "C" fn crossbeam_free(_: Box<Channel>) {}

#[unsafe(no_mangle)]
extern "C" fn crossbeam_send(channel: &Channel, messages: usize) {
    (0..messages).for_each(|_| channel.0.send(black_box([b'x'; 64])).expect("the receiver lives"));
}

/// Waits for `messages`, and returns the length of their payloads.
#[unsafe(no_mangle)]
extern "C" fn crossbeam_receive(channel: &Channel, messages: usize) -> usize {
    channel.1.iter().take(messages).map(|payload| black_box(payload).len()).sum()
}
