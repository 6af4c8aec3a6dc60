//! Both ends of a channel on a single-threaded tokio runtime.

use futures_util::future::join;
use futures_util::{FutureExt, SinkExt, StreamExt};

use crate::support::*;

device_tests![a_sink_and_a_stream_take_turns_on_one_thread, a_stream_that_is_cut_short_ends_with_an_error];

fn block_on<T>(task: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(task)
}

fn a_sink_and_a_stream_take_turns_on_one_thread(device: &Device) {
    let producer = Producer::new(device);
    let (sender, receiver) = producer.pair(|request| producer.reply(request.window(2), schema()));
    let batches = block_on(async {
        let mut sink = sender.into_sink().unwrap();
        let mut stream = receiver.into_stream().unwrap();
        assert!(stream.next().now_or_never().is_none());
        let send = async {
            for byte in 0..200 {
                sink.send(producer.batch(byte, KIB)).await.unwrap();
            }
            sink.close().await.unwrap();
            assert_fails(sink.send(producer.batch(0, 1)).await, ErrorKind::InvalidArgument, "closed");
        };
        join(send, stream.map(Result::unwrap).collect::<Vec<_>>()).await.1
    });
    assert_eq!(batches.into_iter().zip(0..).map(|(batch, byte)| assert_batch(&batch, byte)).count(), 200);
    producer.await_empty();
}

fn a_stream_that_is_cut_short_ends_with_an_error(device: &Device) {
    let producer = Producer::new(device);
    assert_fails(producer.loopback().1.into_stream(), ErrorKind::InvalidArgument, "runtime");
    let (sender, receiver) = producer.loopback();
    let mut items: Vec<_> = block_on(async {
        sender.into_sink().unwrap().send(producer.batch(1, KIB)).await.unwrap();
        receiver.into_stream().unwrap().collect().await
    });
    assert_fails(items.pop().unwrap(), ErrorKind::Aborted, "dropped without finishing");
    assert_batch(&items.pop().unwrap().unwrap(), 1);
}
