"""APGD and Square Attack against pyautoattack, on an adversarially trained network. See docs/white-box-attacks.md."""

import argparse
import time

from cifar_networks import load_cifar_network, load_test_images
from pyautoattack.autopgd_base import APGDAttack
from pyautoattack.square import SquareAttack

import advtransfer as at


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory")
    parser.add_argument("attack", choices=["apgd", "square"])
    parser.add_argument("norm", choices=["linf", "l2"])
    parser.add_argument("eps")
    parser.add_argument("--seeds", type=int, default=1, help="the number of seeds")
    arguments = parser.parse_args()
    model = load_cifar_network(arguments.data_directory, "resnet4b_adv")
    images, labels = load_test_images(arguments.data_directory, range(100))
    is_apgd = arguments.attack == "apgd"
    attack = at.attack("apgd" if is_apgd else "square:queries=1000", arguments.eps, arguments.norm)
    attack.with_steps(2)(model, images, labels, device="cpu")  # prepares the kernels

    def count_correct(batch):
        return int((model(batch).argmax(1) == labels).sum())

    def run_peer(seed):
        settings = {"norm": arguments.norm.capitalize(), "eps": attack.threat.eps, "seed": seed, "device": "cpu"}
        if is_apgd:
            return APGDAttack(model, n_iter=attack.steps, **settings).perturb(images, labels)
        return SquareAttack(model, n_queries=attack.steps, **settings).perturb(images, labels)

    def run_advtransfer(seed):
        return attack(model, images, labels, seed=seed, device="cpu")

    for seed in range(arguments.seeds):
        for name, run_attack in {"advtransfer": run_advtransfer, "pyautoattack": run_peer}.items():
            start_time = time.process_time()
            adversarial = run_attack(seed)
            seconds = time.process_time() - start_time
            rounded_count = count_correct(attack.threat.round_to_levels(adversarial, images))
            print(f"{name}: {count_correct(adversarial)} correct, {rounded_count} in 8 bits, {seconds:.1f} CPU seconds")


if __name__ == "__main__":
    main()
