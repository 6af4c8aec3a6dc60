//! Finding devices, keeping them apart, and surviving `fork` and exit.

use std::sync::Mutex;

use crate::support::*;

device_tests![
    a_device_is_found_again_by_name_and_by_uuid,
    a_missing_gpu_is_an_error_and_never_the_host,
    things_from_two_devices_do_not_mix: cuda,
    the_threads_current_context_is_restored: cuda,
    inherited_handles_fail_in_a_forked_child_and_their_drops_do_nothing,
    a_pool_can_be_dropped_by_an_exit_handler,
];

fn a_device_is_found_again_by_name_and_by_uuid(device: &Device) {
    assert_eq!(&device.to_string().parse::<Device>().unwrap(), device);
    assert_eq!(&Device::from_uuid(device.uuid()).unwrap(), device);
    assert!(device.total_memory() > 64 * MIB && !device.name().is_empty());
    assert_fails(
        Device::from_uuid([0xab; 16]),
        ErrorKind::DeviceMismatch,
        "GPU-abababab-abab-abab-abab-abababababab",
    );
    for text in ["", "gpu", "cuda", "cuda:", "cuda:-1", "cuda:0x"] {
        assert_fails(text.parse::<Device>(), ErrorKind::InvalidArgument, "use auto, host or cuda:N");
    }
}

fn a_missing_gpu_is_an_error_and_never_the_host(_: &Device) {
    assert_fails(Device::cuda(4096), ErrorKind::DeviceUnavailable, "cannot use cuda:4096: ");
    let hidden = Peer::spawn_with(&Device::host(), &[("CUDA_VISIBLE_DEVICES", "")], |host, _| {
        assert_fails(Device::cuda(0), ErrorKind::DeviceUnavailable, "cannot use cuda:0: ");
        assert_eq!(&Device::detect(), host);
    });
    hidden.join();
}

fn things_from_two_devices_do_not_mix(device: &Device) {
    let ([gpu], [host]) = (contexts(device), contexts(&Device::host()));
    assert_fails(BufferMut::zeroed(1, &gpu, host.temp()), ErrorKind::DeviceMismatch, "resource is on host");
    assert_fails(
        filled(1, 1, &gpu, gpu.temp()).to_host(&host),
        ErrorKind::DeviceMismatch,
        "buffer is on cuda:0",
    );
    assert_fails(
        ExecContext::builder(device).temp(host.temp()).build(),
        ErrorKind::DeviceMismatch,
        "temporaries",
    );
    assert_fails(
        ExecContext::builder(device).staging(gpu.temp()).build(),
        ErrorKind::InvalidArgument,
        "pinned",
    );
}

fn the_threads_current_context_is_restored(device: &Device) {
    let device = device.clone();
    let thread = std::thread::spawn(move || {
        drop(contexts::<2>(&device));
        let mut current = std::ptr::dangling_mut();
        // SAFETY: the driver is loaded, and the pointer is to a local.
        unsafe { cudarc::driver::sys::cuCtxGetCurrent(&mut current) }.result().unwrap();
        assert!(current.is_null());
    });
    thread.join().unwrap();
}

fn inherited_handles_fail_in_a_forked_child_and_their_drops_do_nothing(device: &Device) {
    let parent = Peer::spawn(device, |device, _| {
        let ([ctx], pool) = (contexts(device), Pool::new(device).unwrap());
        let buffer = filled(7, KIB, &ctx, &pool);
        ctx.synchronize().unwrap();
        // SAFETY: no other thread of this process holds a lock, and the child leaves by `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            assert_fails(buffer.to_host(&ctx), ErrorKind::Forked, "fork");
            assert_fails(BufferMut::zeroed(1, &ctx, &pool), ErrorKind::Forked, "fork");
            assert_fails(pool.trim(), ErrorKind::Forked, "fork");
            assert_fails(Stream::new(device), ErrorKind::Forked, "fork");
            if device.cuda_ordinal().is_some() {
                assert_fails(Device::cuda(0), ErrorKind::Forked, "before this process forked");
            }
            drop((buffer, pool, ctx));
            let [fresh] = contexts(&Device::host());
            assert_holds(&filled(9, KIB, &fresh, fresh.temp()), 9, &fresh);
            // SAFETY: always safe to call.
            unsafe { libc::_exit(0) };
        }
        let mut status = -1;
        // SAFETY: the pointer is to a local.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        assert_holds(&buffer, 7, &ctx);
    });
    parent.join();
}

fn a_pool_can_be_dropped_by_an_exit_handler(device: &Device) {
    static GLOBAL: Mutex<Option<(Buffer, Pool, ExecContext)>> = Mutex::new(None);
    extern "C" fn drop_global() {
        GLOBAL.lock().unwrap().take().unwrap();
    }
    for _ in 0..10 {
        // Started on the host, so that the handler is registered before CUDA's own and runs after it.
        let run = |_| {
            let mut peer = Peer::spawn(&Device::host(), |_, test| {
                // SAFETY: the handler is a function that lasts as long as the process.
                assert_eq!(unsafe { libc::atexit(drop_global) }, 0);
                let device = test.hear().parse().unwrap();
                let ([ctx], pool) = (contexts(&device), Pool::new(&device).unwrap());
                drop(filled(1, MIB, &ctx, &pool));
                *GLOBAL.lock().unwrap() = Some((filled(2, MIB, &ctx, &pool), pool, ctx));
            });
            peer.say(device);
            peer
        };
        [(); 5].map(run).into_iter().for_each(Peer::join);
    }
}
