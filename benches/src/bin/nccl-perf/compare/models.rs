//! The lengths of two models' parameters, in the order in which PyTorch lists them.

/// GPT-2 small, whose output layer shares the token embedding.
pub fn gpt2_small() -> Vec<usize> {
    const VOCABULARY: usize = 50_257;
    const POSITIONS: usize = 1024;
    const WIDTH: usize = 768;
    const LAYERS: usize = 12;
    let norm = [WIDTH, WIDTH];
    let linear = |inputs: usize, outputs: usize| [inputs * outputs, outputs];
    let layer = [
        norm,
        linear(WIDTH, 3 * WIDTH),
        linear(WIDTH, WIDTH),
        norm,
        linear(WIDTH, 4 * WIDTH),
        linear(4 * WIDTH, WIDTH),
    ];
    let embeddings = [VOCABULARY * WIDTH, POSITIONS * WIDTH];
    [&[embeddings][..], &layer.repeat(LAYERS), &[norm]]
        .concat()
        .concat()
}

/// ResNet-50, for the 1,000 classes of ImageNet.
pub fn resnet50() -> Vec<usize> {
    const CLASSES: usize = 1000;
    const EXPANSION: usize = 4;
    // A convolution has no bias, and the batch norm after it has a scale and a shift.
    let convolution = |inputs: usize, outputs: usize, side: usize| {
        [inputs * outputs * side * side, outputs, outputs]
    };
    let mut channels = 64;
    let mut lens = convolution(3, channels, 7).to_vec();
    for (width, blocks) in [(64, 3), (128, 4), (256, 6), (512, 3)] {
        for block in 0..blocks {
            lens.extend(convolution(channels, width, 1));
            lens.extend(convolution(width, width, 3));
            lens.extend(convolution(width, EXPANSION * width, 1));
            if block == 0 {
                lens.extend(convolution(channels, EXPANSION * width, 1));
            }
            channels = EXPANSION * width;
        }
    }
    lens.extend([channels * CLASSES, CLASSES]);
    lens
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_models_have_their_known_sizes() {
        let size = |lens: Vec<usize>| (lens.len(), lens.iter().sum::<usize>());
        assert_eq!(size(gpt2_small()), (148, 124_439_808));
        assert_eq!(size(resnet50()), (161, 25_557_032));
    }
}
