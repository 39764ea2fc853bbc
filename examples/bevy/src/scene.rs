//! The scene, which knows nothing of the model: a lighthouse at night, its keeper, and what she says.

use bevy::camera::ScalingMode;
use bevy::prelude::*;
use bevy::sprite::Anchor;
use bevy::text::TextBounds;

#[derive(Resource, Default)]
pub struct Speech {
    /// The line at the foot of the window.
    pub caption: String,
    /// What is in the keeper's bubble.
    pub words: String,
    pub is_talking: bool,
}

#[derive(Component)]
enum Motion {
    Still,
    Beam,
    Mouth,
    /// It circles around this point.
    Wave(Vec2),
}

#[derive(Component)]
enum Line {
    Caption,
    Words,
}

pub fn plugin(app: &mut App) {
    app.insert_resource(ClearColor(Color::srgb_u8(20, 28, 58)))
        .init_resource::<Speech>()
        .add_systems(Startup, spawn)
        .add_systems(Update, (animate, show_speech.run_if(resource_changed::<Speech>)));
}

fn spawn(mut commands: Commands, mut meshes: ResMut<Assets<Mesh>>, mut materials: ResMut<Assets<ColorMaterial>>) {
    use Motion::{Beam, Mouth, Still, Wave};
    let scaling_mode = ScalingMode::AutoMin { min_width: 800.0, min_height: 450.0 };
    commands.spawn((
        Camera2d,
        Projection::from(OrthographicProjection { scaling_mode, ..OrthographicProjection::default_2d() }),
    ));

    // Each shape is in front of the one before.
    let mut z = 0.0;
    let mut add = |shape: Mesh, rgba: u32, x: f32, y: f32, motion: Motion| {
        let color = Color::from(Srgba::from_u8_array(rgba.to_be_bytes()));
        z += 1.0;
        let looks = (Mesh2d(meshes.add(shape)), MeshMaterial2d(materials.add(color)));
        commands.spawn((looks, Transform::from_xyz(x, y, z), motion));
    };
    let disc = |radius| Mesh::from(Circle::new(radius));
    let block = |width, height| Mesh::from(Rectangle::new(width, height));
    let wedge = |a, b, c| Mesh::from(Triangle2d::new(a, b, c));

    for star in (0..40).map(|star| star as f32) {
        add(disc(1.2), 0xc8d0f0ff, 390.0 * (star * 2.4).sin(), star * 7.0 - 60.0, Still);
    }
    add(wedge(Vec2::ZERO, vec2(620.0, -55.0), vec2(620.0, 55.0)), 0xffe9a018, -290.0, 140.0, Beam);
    for (band, rgba) in [0xf0ece0ff, 0xc8483cff].into_iter().cycle().take(5).enumerate() {
        add(block(76.0 - 6.0 * band as f32, 46.0), rgba, -290.0, 46.0 * band as f32 - 82.0, Still);
    }
    add(block(34.0, 30.0), 0xffe07aff, -290.0, 140.0, Still);
    add(wedge(vec2(-30.0, 0.0), vec2(30.0, 0.0), vec2(0.0, 28.0)), 0xc8483cff, -290.0, 155.0, Still);

    add(Capsule2d::new(26.0, 50.0).into(), 0xf2b632ff, -160.0, -75.0, Still);
    add(disc(24.0), 0xf0c8a4ff, -160.0, -8.0, Still);
    add(CircularSector::new(25.0, 1.57).into(), 0xf2b632ff, -160.0, 4.0, Still);
    add(block(66.0, 5.0), 0xf2b632ff, -160.0, 4.0, Still);
    add(disc(2.6), 0x302830ff, -165.0, -7.0, Still);
    add(disc(2.6), 0x302830ff, -149.0, -7.0, Still);
    add(disc(6.0), 0x7a3030ff, -157.0, -20.0, Mouth);
    add(Ellipse::new(210.0, 75.0).into(), 0x3a3c4cff, -240.0, -170.0, Still);

    for (y, rgba) in [(-185.0, 0x1f4a78ff), (-215.0, 0x183a62ff)] {
        for x in (-9..=9).map(|crest| 55.0 * crest as f32 + y % 55.0) {
            add(disc(42.0), rgba, x, y, Wave(vec2(x, y)));
        }
    }
    add(block(450.0, 200.0), 0xf8f4e8ff, 145.0, 10.0, Still);
    add(wedge(vec2(0.0, 14.0), vec2(-36.0, 0.0), vec2(0.0, -14.0)), 0xf8f4e8ff, -79.0, -16.0, Still);

    let text = |x, y| (Text2d::default(), TextFont::from_font_size(15.0), Transform::from_xyz(x, y, z + 1.0));
    let bubble = (TextColor(Color::BLACK), TextBounds::new(422.0, 180.0), Anchor::TOP_LEFT);
    commands.spawn((Line::Words, text(-66.0, 100.0), bubble));
    commands.spawn((Line::Caption, text(0.0, -205.0)));
}

fn animate(time: Res<Time>, speech: Res<Speech>, mut shapes: Query<(&Motion, &mut Transform)>) {
    let now = time.elapsed_secs_wrapped();
    for (motion, mut transform) in &mut shapes {
        match *motion {
            Motion::Still => {}
            Motion::Beam => transform.scale.x = now.cos(),
            Motion::Mouth => transform.scale.y = if speech.is_talking { 0.65 + 0.35 * (14.0 * now).sin() } else { 0.2 },
            Motion::Wave(centre) => {
                let offset = 6.0 * Vec2::from_angle(1.5 * now + centre.element_sum() / 60.0);
                transform.translation = (centre + offset).extend(transform.translation.z);
            }
        }
    }
}

fn show_speech(speech: Res<Speech>, mut lines: Query<(&Line, &mut Text2d)>) {
    for (line, text) in &mut lines {
        let wanted = match line {
            Line::Caption => &speech.caption,
            Line::Words => &speech.words,
        };
        text.map_unchanged(|text| &mut text.0).clone_from_if_neq(wanted);
    }
}
