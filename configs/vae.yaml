# A variational autoencoder (Kingma and Welling, 2014) for Fashion-MNIST.
# To draw new, standardized images: model.forward({"code": np.random.default_rng().standard_normal((16, 10))})
layers:
  - {name: image, type: data, image_conf: {channels: 1, img_size: 28}}
  - {name: encoder, type: fc, size: 256, act: relu}
  - {name: mean, type: fc, size: 10}
  - {name: log_variance, type: fc, size: 10, inputs: [encoder]}
  - {name: kl, type: expression, inputs: [mean, log_variance], formula: "0.5 * (x1 ** 2 + exp(x2) - 1 - x2)"}
  - {name: code, type: gaussian_sample, inputs: [mean, log_variance]}
  - {name: decoder, type: fc, size: 256, act: relu}
  - {name: pixels, type: fc, size: 784}
  - {name: drawing, type: reshape, shape: [28, 28, 1]}
outputs:
  drawing: {loss: mse}
  # Both losses are means, so this is the evidence lower bound for a pixel variance of 0.5: 10 / 784.
  kl: {loss: mean, weight: 0.0128}
optimizer: {type: adam, lr: 3e-3}
train: {batch_size: 128, epochs: 10, schedule: one_cycle}
data: {type: fashion_mnist, validation: 0.05, reconstruct: true}
